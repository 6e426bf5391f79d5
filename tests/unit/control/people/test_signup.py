"""Who becomes a user by their Unix group. Every Debian has the accounts and groups used here."""

import pwd

import pytest

from dibs.control.people import signup, users
from dibs.control.people.users import NewUser, UserChange
from dibs.control.policy import server_settings
from dibs.model.errors import Invalid, Rejected, Unauthenticated
from tests.support.rig import Rig


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path, signup_groups="lab,cv:vision,asr:speech")


def sign_up(rig, account, *groups):
    return rig.do(lambda state: signup.sign_up(state, account, groups))


def test_a_primary_group_counts_and_a_missing_one_does_not():
    uid = pwd.getpwnam("daemon").pw_uid
    assert signup.groups_of("daemon", uid, ["gone", "root", "daemon"]) == ["daemon"]
    with pytest.raises(Unauthenticated, match="two Unix accounts"):
        signup.groups_of("daemon", uid + 1, ["daemon"])
    with pytest.raises(Unauthenticated, match="is root"):
        signup.groups_of("root", 0, ["root"])


def test_a_member_gets_the_role_the_budget_and_the_team_of_their_first_group_that_has_one(rig):
    chosen = {"signup_role": "lead", "signup_team": "guests", "signup_gpu_hours": "2"}
    rig.run(server_settings.change_settings, chosen | {"signup_budget_per": "week"})
    ada, cy = sign_up(rig, "ada", "asr", "cv", "lab"), sign_up(rig, "cy", "lab")
    assert (ada.level, ada.team, ada.unix_user, cy.team) == ("lead", "vision", "ada", "guests")
    for _ in range(2):
        assert sign_up(rig, "ada", "cv") == ada
        with pytest.raises(Rejected, match="ada's budget of 2 GPU-hours a week"):
            rig.submit(ada, time_limit="3h")
        assert len(rig.state.spending.budgets) == 2
        rig.restart()


@pytest.mark.parametrize(
    ("account", "group", "cause"),
    [
        ("ada", "other", "in none of the groups"),
        ("Bob", "lab", "there is a user bob who is not linked"),
        ("nobody", "lab", "runs many users' jobs"),
        ("CORP\\ada", "lab", "cannot become a user by itself"),
    ],
)
def test_others_are_refused_with_the_cause(rig, account, group, cause):
    with pytest.raises(Unauthenticated, match=cause):
        sign_up(rig, account, group)
    assert len(rig.state.directory.users) == 1


def test_someone_who_was_disabled_or_unlinked_does_not_come_back(rig):
    rig.run(users.add_user, NewUser("dee", unix_user="daemon"))
    rig.run(users.change_user, "dee", UserChange(disabled=True))
    assert sign_up(rig, "daemon", "lab").disabled
    rig.run(users.change_user, "dee", UserChange(unix_user=None))
    rig.restart()
    for account, cause in (("daemon", "unlinked .* from the user dee"), ("dee", "is disabled")):
        with pytest.raises(Unauthenticated, match=cause):
            sign_up(rig, account, "lab")


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"signup_groups": "no-such-group"}, "has no Unix group 'no-such-group'"),
        ({"signup_groups": "daemon,daemon:x"}, "named twice"),
        ({"signup_groups": "daemon:Vision"}, "did you mean 'vision'"),
        ({"signup_team": "Vision"}, "did you mean 'vision'"),
        ({"signup_role": "admin"}, "cannot be admin"),
        ({"signup_gpu_hours": "-1"}, "must be a number from 0"),
    ],
)
def test_a_mistaken_setting_is_refused(rig, values, cause):
    rig.add_user("ada", team="vision")
    with pytest.raises(Invalid, match=cause):
        rig.run(server_settings.change_settings, values)


def test_the_teams_that_the_settings_name_are_there_before_their_members(rig):
    values = {"signup_groups": "daemon:robots,bin:Robots,sys", "signup_team": "guests"}
    rig.run(server_settings.change_settings, values)
    rig.restart()
    assert set(rig.state.directory.teams) == {"robots", "guests"}
