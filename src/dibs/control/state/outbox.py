"""The messages that wait to be sent, and the latest that were sent or given up."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from dibs.control.state.records import Records
from dibs.model.notifications import AllowlistEntry, Delivery, Destination, Message, Notice, Topic
from dibs.model.transaction import Changes
from dibs.notify.messages import Result, Verdict
from dibs.store.reader import Reader

# Past this, one destination's further notices share a message. So the outbox fits in memory, and
# an endpoint that comes back is not flooded.
MOST_WAITING = 50
KEPT = {Delivery.SENT: 20, Delivery.FAILED: 100}  # for each user

_MOST_LISTED = 100
_LONGEST_PAUSE_SECONDS = 300.0
_PATIENCE_SECONDS = 24 * 3600.0
_LEAST_TRIES, _MOST_REFUSALS = 10, 3
_DID = {
    Topic.COMPLETED: "completed",
    Topic.FAILED: "failed",
    Topic.CANCELLED: "were cancelled",
    Topic.EVICTED: "were evicted",
    Topic.APPROVAL: "need approval",
    Topic.UNWATCHED: "are out of reach",
}

# A user and a URL. Its messages go one at a time, in order.
Lane = tuple[int, str]


def lane_of(destination: Destination) -> Lane:
    return destination.user_id, destination.url


class Outbox:
    def __init__(self, reader: Reader, changes: Callable[[], Changes]) -> None:
        self.allowances = Records("allowance", AllowlistEntry, reader, changes)
        self.destinations = Records("destination", Destination, reader, changes)  # standing
        self.messages = Records("message", Message, reader, changes)
        self.evicted_groups = Records("evicted_group", bool, reader, changes)  # and told of it
        self.lanes: dict[Lane, list[int]] = {}
        self._settled: dict[tuple[int, Delivery], list[int]] = {}
        for message in sorted(self.messages.values(), key=lambda message: message.id):
            self._ids_like(message).append(message.id)
        self.stirred = set(self.lanes)  # for the postman to look at

    def first_in(self, lane: Lane) -> Message | None:
        ids = self.lanes.get(lane)
        return self.messages[str(ids[0])] if ids else None

    def of(self, user_id: int | None) -> list[Message]:
        """Newest first. None means everyone's."""
        chosen = (m for m in self.messages.values() if user_id in (None, m.to.user_id))
        return sorted(chosen, key=lambda message: -message.id)

    def post(self, message: Message) -> None:
        waiting = self.lanes.get(lane_of(message.to), [])
        if len(waiting) > MOST_WAITING:
            last = self.messages[str(waiting[-1])]
            message = merged([last, message])
        self.put(message)

    def put(self, message: Message) -> None:
        old = self.messages.get(str(message.id))
        if old is None or old.status is not message.status:
            if old:
                self.remove(old)
            ids = self._ids_like(message)
            ids.append(message.id)
            if len(ids) > KEPT.get(message.status, len(ids)):
                self.remove(self.messages[str(ids[0])])
        self.messages.put(message.id, message)
        self.stirred.add(lane_of(message.to))

    def remove(self, message: Message) -> None:
        self.messages.remove(message.id)
        self._ids_like(message).remove(message.id)
        if not self.lanes.get(lane := lane_of(message.to), True):
            del self.lanes[lane]
        self.stirred.add(lane)

    def note(self, tried: Message, result: Result, now: float, wall: float) -> Message | None:
        """What came of a try. Noting it twice changes nothing, since a commit may be in doubt."""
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

    def _ids_like(self, message: Message) -> list[int]:
        if message.status is Delivery.WAITING:
            return self.lanes.setdefault(lane_of(message.to), [])
        return self._settled.setdefault((message.to.user_id, message.status), [])


def merged(messages: Sequence[Message]) -> Message:
    """One in place of them all, with a line for each as far as there is room."""
    count = sum(message.stands_for for message in messages)
    lines = [
        line
        for each in messages[:_MOST_LISTED]
        for line in (each.notice.text.split("\n") if each.stands_for > 1 else [each.notice.title])
    ][:_MOST_LISTED]
    more = [f"and {count - len(lines)} more; `dibs list` shows them"] * (count > len(lines))
    topics = {message.notice.topic for message in messages}
    topic = topics.pop() if len(topics) == 1 else None
    title = f"{count} jobs {_DID[topic]}" if topic else f"News of {count} jobs"
    notice = Notice(topic=topic, title=title, text="\n".join(lines + more))
    return replace(messages[0], notice=notice, stands_for=count)


def _is_hopeless(message: Message, verdict: Verdict, now: float) -> bool:
    if verdict in (Verdict.UNUSABLE, Verdict.FORBIDDEN) or message.refusals >= _MOST_REFUSALS:
        return True
    return message.tries >= _LEAST_TRIES and now - message.since > _PATIENCE_SECONDS
