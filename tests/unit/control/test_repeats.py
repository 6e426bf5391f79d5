"""A request that is sent again after a lost reply makes nothing twice, even across a restart."""

import pytest

from dibs.control.nodes import drains, worker_admin
from dibs.control.people import tokens, users
from dibs.control.policy import approval_rules
from dibs.model.errors import WrongState
from tests.support.rig import Rig


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


def twice(rig, use_case, *args):
    first = rig.run(use_case, *args)
    rig.clock.advance(90)
    rig.restart()
    return first, rig.run(use_case, *args)


def test_a_repeat_gives_a_user_and_a_token_a_new_secret_in_place_of_the_lost_one(rig):
    (user, lost, _), (same, secret, _) = twice(rig, users.add_user, users.NewUser("ada"), "key")
    (token, _, lost_too), (again, _, other) = twice(rig, tokens.create, "ada", "ci", None, "key-2")
    assert (same, again.id) == (user, token.id)
    known = rig.state.directory.tokens
    works = [tokens.digest_of(each) in known for each in (lost, secret, lost_too, other)]
    assert works == [False, True, False, True]
    with pytest.raises(WrongState, match="exists"):
        rig.run(users.add_user, users.NewUser("ada"), "another key")


def test_a_repeat_does_not_revive_a_revoked_token_or_end_a_session(rig):
    user, secret, _ = rig.run(users.add_user, users.NewUser("ada"), "key")
    first = rig.state.directory.tokens[tokens.digest_of(secret)]
    rig.run(tokens.open_session, first, caller=user)
    with pytest.raises(WrongState, match="exists"):
        rig.run(users.add_user, users.NewUser("ada"), "key")
    token, _, _ = rig.run(tokens.create, "ada", None, None, "key-2")
    rig.run(tokens.revoke, token.id)
    assert rig.run(tokens.create, "ada", None, None, "key-2")[0].id != token.id


def test_a_repeat_makes_no_second_worker_window_or_rule(rig):
    rig.workers.turn_away = lambda *_: None
    (worker, lost, _), (same, secret, _) = twice(
        rig, worker_admin.add, worker_admin.NewWorker("shed"), "key"
    )
    assert (same.id, same.digest) == (worker.id, tokens.digest_of(secret))
    assert secret != lost

    window = drains.NewDrain(node="box", at="+2h", duration="1h")
    first, second = twice(rig, drains.drain, window, "key")
    assert list(rig.state.closures.drains.values()) == [first.drain] == [second.drain]

    rule = approval_rules.RuleForm(condition="cost_exceeds", threshold=5)
    first, second = twice(rig, approval_rules.add_rule, rule)
    assert list(rig.state.rules.values()) == [first] == [second]
    rig.run(approval_rules.add_rule, approval_rules.RuleForm(condition="cost_exceeds", threshold=6))
    assert len(rig.state.rules) == 2
