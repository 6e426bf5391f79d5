"""What manifests would change and bring about, and applying them only if that is what was shown."""

import hashlib
from collections import Counter
from collections.abc import Callable
from functools import partial

from msgspec import Struct, json

from dibs.control.queues import apply
from dibs.control.queues.apply import Application
from dibs.control.state.live import State
from dibs.control.state.view import StateView
from dibs.manifests.differences import (
    FieldChange,
    changes_of,
    differing,
    fields_of,
    name_of,
    nested,
    text_of,
)
from dibs.manifests.queues import Manifests, read_manifests
from dibs.model.errors import Outdated
from dibs.model.people import User
from dibs.model.queue import Tree
from dibs.scheduler.messages import Change, Enqueue, SetQueues
from dibs.sim.what_if import Consequences, consequences_of

_EFFECT_DIFFERS = "the effect now differs from what was shown, so nothing was applied"


class QueueEdit(Struct, frozen=True):
    """Manifests to apply. Given the `base` that they were edited from, only the edits count."""

    manifests: Manifests
    only_new: bool
    base: Manifests | None = None


class QueueReview(Struct, frozen=True):
    """The effect of an edit. Equal effects have equal digests."""

    changes: list[FieldChange]
    consequences: Consequences
    digest: str


def check(state: StateView, edit: QueueEdit) -> Application:
    return apply.check_manifests(state, _rebased(state.queues, edit), edit.only_new)


def review(before: Tree, after: Tree, history: list[Change], now: float) -> QueueReview:
    changed = [queue for name, queue in after.items() if queue != before.get(name)]
    changes = [each for queue in changed for each in changes_of(before.get(queue.name), queue)]
    consequences = consequences_of(SetQueues(after), history, now)
    victims = sorted(each.job for each in consequences.evict if not each.anyway)
    # Which jobs start is left out, since in a sweep of short jobs that changes all the time.
    queue_of = {each.job.id: each.job.queue for each in history if isinstance(each, Enqueue)}
    starts = Counter(queue_of[each.job] for each in consequences.start)
    effect = json.encode([changes, victims, starts], order="sorted")
    return QueueReview(changes, consequences, hashlib.sha256(effect).hexdigest()[:16])


def reviewer(state: StateView, after: Tree) -> Callable[[], QueueReview]:
    """Returns the review of new queues as things stand now, to be worked out in a thread."""
    return partial(review, dict(state.queues), after, state.scheduler.short_history(), state.now())


def confirmer(state: StateView, edit: QueueEdit, digest: str) -> Callable[[], Tree]:
    """Returns a check, for a thread, that an edit has the effect of an earlier review.

    The check gives the queues for which that holds.
    """
    before, work_out = dict(state.queues), reviewer(state, check(state, edit).tree)

    def confirm() -> Tree:
        if work_out().digest != digest:
            raise Outdated(_EFFECT_DIFFERS)
        return before

    return confirm


def apply_edit(state: State, caller: User, edit: QueueEdit, confirmed: Tree | None) -> Application:
    """Applies an edit. Given the queues that its effect was `confirmed` for, it refuses others."""
    if confirmed is not None and confirmed != state.queues:
        raise Outdated(_EFFECT_DIFFERS)
    return apply.apply(state, caller, _rebased(state.queues, edit), edit.only_new)


def _rebased(tree: Tree, edit: QueueEdit) -> Manifests:
    """Returns the manifests with what others have changed since `base`, and a warning of each."""
    manifests, bases = edit.manifests, edit.base.queues if edit.base else {}
    queues, places, warnings = dict(manifests.queues), manifests.fields, [*manifests.warnings]
    for name in (name for name in queues if name in bases):
        if name not in tree:
            warnings.append(f"queue {name}: someone deleted it meanwhile; this makes it again")
            continue
        base, mine, theirs = (fields_of(each[name]) for each in (bases, queues, tree))
        if theirs == base:
            continue
        for path in differing(base, theirs):
            was, now = text_of(base.get(path)) or "none", text_of(theirs.get(path)) or "none"
            if mine.get(path) == base.get(path):
                mine[path] = theirs.get(path)
            fate = "that is kept" if mine.get(path) == theirs.get(path) else "this replaces that"
            change = f"someone changed {name_of(path)} from {was} to {now} meanwhile"
            warnings.append(f"queue {name}: {change}; {fate}")
        queues[name] = read_manifests(json.encode(nested(mine)).decode(), "").queues[name]
    return Manifests(queues, places, warnings)
