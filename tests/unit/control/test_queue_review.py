"""Edits of queues: merged with what others have changed, and applied only as they were reviewed."""

import json

import pytest

from dibs.control.jobs import actions
from dibs.control.queues import apply as queues
from dibs.control.queues import review
from dibs.manifests.queues import manifest_of, read_manifests
from dibs.model.errors import Invalid, Outdated
from tests.support.rig import ALICE, Rig

GPU = "nvidia.com/gpu"


def manifests(annotations=None, **spec):
    metadata = {"name": "a", "annotations": annotations}
    return read_manifests(json.dumps({"kind": "Queue", "metadata": metadata, "spec": spec}), "")


def apply(rig, edited, base=None, digest=None):
    edit = review.QueueEdit(edited, False, base)
    return rig.run(review.apply_edit, edit, digest and review.confirmer(rig.state, edit, digest)())


def digest_of(rig, edited):
    state = rig.state
    tree = review.check(state, review.QueueEdit(edited, False)).tree
    return review.reviewer(state, tree)().digest


def test_an_edit_keeps_what_others_added_changed_and_removed(tmp_path):
    rig, limit = Rig(tmp_path, "a100:4"), {"dibs/max-time-limit": "1h"}
    apply(rig, base := manifests(capability={GPU: 4}, deserved={GPU: 1, "cpu": 1}))
    apply(rig, manifests(limit, deserved={GPU: 2, "cpu": 1}))
    mine = manifests(capability={GPU: 4}, deserved={GPU: 1}, weight=3)
    warnings = apply(rig, mine, base).warnings
    expected = manifests(limit, deserved={GPU: 2}, weight=3).queues["a"]
    assert manifest_of(rig.state.queues["a"]) == manifest_of(expected)
    assert rig.state.queues["a"].max_time_limit == 3600
    assert sum(warning.endswith("meanwhile; that is kept") for warning in warnings) == 3


def test_two_edits_that_are_wrong_only_together_are_refused(tmp_path):
    rig = Rig(tmp_path)
    apply(rig, base := manifests())
    apply(rig, manifests({"dibs/max-time-limit": "1h"}))
    with pytest.raises(Invalid, match="default-time-limit is above"):
        apply(rig, manifests({"dibs/default-time-limit": "2h"}), base)


def test_a_digest_is_refused_once_the_values_or_the_victims_differ(tmp_path):
    rig, wanted = Rig(tmp_path), manifests(deserved={GPU: 1})
    apply(rig, manifests(deserved={GPU: 0}))
    borrower, digest = rig.submit(), digest_of(rig, wanted)
    rig.submit()  # it waits in another queue, and changes nothing of the effect
    assert digest_of(rig, wanted) == digest
    apply(rig, manifests(deserved={GPU: 0}, weight=2))
    with pytest.raises(Outdated):
        apply(rig, wanted, digest=digest)
    digest = digest_of(rig, wanted)
    rig.submit(queue="a")
    with pytest.raises(Outdated):
        apply(rig, wanted, digest=digest)
    assert rig.backend.stops == []
    apply(rig, wanted, digest=digest_of(rig, wanted))
    assert rig.backend.stops == [borrower]


def test_an_edit_is_refused_if_the_queues_change_after_its_effect_was_confirmed(tmp_path):
    rig, edit = Rig(tmp_path), review.QueueEdit(manifests(weight=2), False)
    confirmed = review.confirmer(rig.state, edit, digest_of(rig, edit.manifests))()
    apply(rig, manifests(weight=3))
    with pytest.raises(Outdated):
        rig.run(review.apply_edit, edit, confirmed)


def test_a_queue_is_in_use_or_free_as_the_same_turn_has_left_its_jobs(tmp_path):
    rig = Rig(tmp_path)
    apply(rig, manifests())

    def delete(state):
        return queues.delete(state, ALICE, "a")

    job, refusal = rig.controller.turn([rig.submission(queue="a", hold=True), delete])
    assert "unfinished jobs" in str(refusal)
    assert "unfinished jobs" in str(rig.controller.turn([delete])[0])
    rig.controller.turn([lambda state: actions.cancel(state, ALICE, [state.jobs[job]]), delete])
    assert "a" not in rig.state.queues
