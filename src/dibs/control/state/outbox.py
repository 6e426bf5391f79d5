"""The notifications that wait to be sent, and the latest that were sent or given up."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from dibs.control.state.records import Records
from dibs.model.notifications import AllowlistEntry, Delivery, Destination, Message, Notice, Topic
from dibs.model.transaction import Changes
from dibs.notify.messages import Result, Verdict
from dibs.store.reader import Reader

# Past this many waiting messages, a destination's notices are merged. So the outbox stays small,
# and an endpoint that comes back is not flooded.
MOST_WAITING = 50
KEPT = {Delivery.SENT: 20, Delivery.FAILED: 100}  # how many are kept for each user

_MOST_LISTED = 100
_LONGEST_PAUSE_SECONDS = 300.0
_GIVE_UP_SECONDS = 24 * 3600.0
_LEAST_TRIES, _MOST_REFUSALS = 10, 3
_PLURAL_VERB_OF = {
    Topic.COMPLETED: "completed",
    Topic.FAILED: "failed",
    Topic.CANCELLED: "were cancelled",
    Topic.EVICTED: "were evicted",
    Topic.APPROVAL: "need approval",
    Topic.UNWATCHED: "are out of reach",
    Topic.WARNING: "have warnings",
}

# A user's id and a URL. The messages of one lane are sent one at a time, in order.
Lane = tuple[int, str]


def lane_of(destination: Destination) -> Lane:
    return destination.user_id, destination.url


class Outbox:
    def __init__(self, reader: Reader, changes: Callable[[], Changes]) -> None:
        self.allowlist = Records("allowance", AllowlistEntry, reader, changes)
        self.destinations = Records("destination", Destination, reader, changes)  # users' own
        self.messages = Records("message", Message, reader, changes)
        # The groups whose first eviction has been reported, as no later one is.
        self.evicted_groups = Records("evicted_group", bool, reader, changes)
        # For each group, the subjects on which a warning has been sent, as no later one is.
        self.warned_groups = Records("warned_group", list[str], reader, changes)
        self.lanes: dict[Lane, list[int]] = {}  # the ids of the waiting messages
        self._finished: dict[tuple[int, Delivery], list[int]] = {}
        for message in sorted(self.messages.values(), key=lambda message: message.id):
            self._ids_with_status(message).append(message.id)
        self.changed_lanes = set(self.lanes)  # for the OutboxSender to look at
        self._open_ids = {message.id for message in self.messages.values() if message.is_open}

    def first_in(self, lane: Lane) -> Message | None:
        """Returns the message to send next. One that is open holds up its lane."""
        ids = self.lanes.get(lane)
        return self.messages[str(ids[0])] if ids and ids[0] not in self._open_ids else None

    def open_in(self, lane: Lane) -> list[Message]:
        ids = self.lanes.get(lane, [])
        return [self.messages[str(each)] for each in ids if each in self._open_ids]

    def close(self, made_by: float) -> None:
        """Lets the open messages be sent that were made by then, on the steady clock."""
        for message_id in sorted(self._open_ids):
            if (message := self.messages[str(message_id)]).since <= made_by:
                self.put(replace(message, is_open=False))

    def of(self, user_id: int | None) -> list[Message]:
        """Returns a user's messages or, given None, everyone's, newest first."""
        chosen = (m for m in self.messages.values() if user_id in (None, m.to.user_id))
        return sorted(chosen, key=lambda message: -message.id)

    def post(self, message: Message) -> None:
        """Adds a new message, or merges it into the last one if its lane is full."""
        waiting = self.lanes.get(lane_of(message.to), [])
        if len(waiting) > MOST_WAITING:
            last = self.messages[str(waiting[-1])]
            message = merged([last, message])
        self.put(message)

    def put(self, message: Message) -> None:
        """Stores a new or changed message, and drops the oldest finished one beyond `KEPT`."""
        old = self.messages.get(str(message.id))
        if old is None or old.status is not message.status:
            if old:
                self.remove(old)
            ids = self._ids_with_status(message)
            ids.append(message.id)
            if len(ids) > KEPT.get(message.status, len(ids)):
                self.remove(self.messages[str(ids[0])])
        self.messages.put(message.id, message)
        if message.is_open:
            self._open_ids.add(message.id)
        else:
            self._open_ids.discard(message.id)
        self.changed_lanes.add(lane_of(message.to))

    def remove(self, message: Message) -> None:
        self.messages.remove(message.id)
        self._open_ids.discard(message.id)
        self._ids_with_status(message).remove(message.id)
        if not self.lanes.get(lane := lane_of(message.to), True):
            del self.lanes[lane]
        self.changed_lanes.add(lane)

    def note(self, tried: Message, result: Result, now: float, wall: float) -> Message | None:
        """Records the result of a try, and returns the changed message.

        Recording it twice changes nothing, since a commit that seemed to fail may have been made.
        """
        message = self.messages.get(str(tried.id))
        if not message or message.status is not Delivery.WAITING or message.tries != tried.tries:
            return None
        message = replace(
            message,
            to=replace(message.to, shown=result.shown or message.to.shown),
            tries=message.tries + 1,
            refusals=message.refusals + (result.verdict is Verdict.REFUSED),
            tried_at=wall,
            error=result.cause,
            due=now + min(2.0 ** min(message.tries, 20), _LONGEST_PAUSE_SECONDS),
        )
        if result.verdict is Verdict.DONE:
            to, notice = replace(message.to, url=""), replace(message.notice, text="", log=None)
            message = replace(message, status=Delivery.SENT, to=to, notice=notice)
        elif _is_hopeless(message, result.verdict, now):
            message = replace(message, status=Delivery.FAILED)
        self.put(message)
        return message

    def _ids_with_status(self, message: Message) -> list[int]:
        if message.status is Delivery.WAITING:
            return self.lanes.setdefault(lane_of(message.to), [])
        return self._finished.setdefault((message.to.user_id, message.status), [])


def merged(messages: Sequence[Message]) -> Message:
    """Returns one message in place of them all, with a line for each as far as there is room."""
    count = sum(message.stands_for for message in messages)
    lines = [
        line
        for each in messages[:_MOST_LISTED]
        for line in (each.notice.text.split("\n") if each.stands_for > 1 else [each.notice.title])
    ][:_MOST_LISTED]
    if count > len(lines):
        lines.append(f"and {count - len(lines)} more; `dibs list` shows them")
    topics = {message.notice.topic for message in messages}
    topic = topics.pop() if len(topics) == 1 else None
    title = f"{count} jobs {_PLURAL_VERB_OF[topic]}" if topic else f"News of {count} jobs"
    notice = Notice(topic=topic, title=title, text="\n".join(lines))
    return replace(messages[0], notice=notice, stands_for=count)


def _is_hopeless(message: Message, verdict: Verdict, now: float) -> bool:
    if verdict in (Verdict.UNUSABLE, Verdict.FORBIDDEN) or message.refusals >= _MOST_REFUSALS:
        return True
    return message.tries >= _LEAST_TRIES and now - message.since > _GIVE_UP_SECONDS
