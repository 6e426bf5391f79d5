"""Importing users: all or none, and safe to repeat."""

import pytest

from dibs.control.people import imports, tokens, users
from dibs.control.people.imports import ImportForm
from dibs.control.people.roster import read_roster
from dibs.control.policy import server_settings
from dibs.model.errors import Invalid, Rejected
from tests.support.rig import ALICE, BOB, Rig

LAB = "name,role,team,gpu_hours\nada,lead,vision,2\ncy,,speech,\n"


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


def run(rig, text, use_case=imports.apply, caller=ALICE, **options):
    roster, form = read_roster(text, "lab.csv"), ImportForm(text, **options)
    faults = imports.look_up_accounts(roster, form.link)
    return rig.run(use_case, roster, faults, form, caller=caller)


def stored(rig):
    rig.restart()
    state = rig.state
    with rig.store.read() as reader:
        trail = reader.audit(None, None, 0, 1000, 0)
    kept = state.directory.users, state.directory.teams, state.directory.tokens
    return [*map(dict, kept), dict(state.spending.budgets), trail]


def test_an_import_adds_users_teams_and_budgets_as_its_dry_run_said(rig):
    before = stored(rig)
    planned = run(rig, LAB, imports.preview)
    assert stored(rig) == before
    assert run(rig, LAB) == planned
    assert [(u.name, u.result, u.role, u.team, u.budgets) for u in planned.users] == [
        ("ada", "added", "lead", "vision", ["2 GPU-hours a month (block)"]),
        ("cy", "added", "researcher", "speech", []),
    ]
    assert set(rig.state.directory.teams) == {"vision", "speech"}
    with pytest.raises(Rejected, match="ada's budget of 2 GPU-hours"):
        rig.submit(rig.state.directory.named("ada"), time_limit="3h")


def test_the_same_file_again_changes_nothing_and_makes_no_more_tokens(rig):
    secrets = [user.token for user in run(rig, LAB, tokens=True).users]
    owners = [rig.state.directory.tokens[tokens.digest_of(each)].user_id for each in secrets]
    assert [rig.state.directory.user(each).name for each in owners] == ["ada", "cy"]
    before = stored(rig)
    again = run(rig, LAB, tokens=True).users
    assert [(user.result, user.token) for user in again] == [("unchanged", None)] * 2
    assert stored(rig) == before


def test_an_empty_cell_keeps_none_clears_and_nobody_is_enabled(rig):
    run(rig, LAB)
    rig.run(users.change_user, "cy", users.UserChange(disabled=True))
    text = f"name,role,team,gpu_hours\nAda,,none,none\ncy,lead,,5\n{ALICE.name},viewer,x,1"
    assert [(user.result, user.note) for user in run(rig, text).users] == [
        ("changed", "had 2 GPU-hours a month (block); team was vision"),
        ("changed", "role was researcher; stays disabled"),
        ("unchanged", "runs the server, and stays as it is"),
    ]
    rig.restart()
    ada, cy = map(rig.state.directory.named, ("ada", "cy"))
    assert (ada.level, ada.team, cy.team, cy.disabled) == ("lead", None, "speech", True)
    assert [budget.name for budget in rig.state.spending.budgets.values()] == ["cy"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("dee,boss,,", "there is no role 'boss'"),
        ("dee,,,no-such-account", "the server's machine has no Unix account"),
        ("dee,,,root", "'root' is root"),
    ],
)
def test_one_bad_row_imports_nobody(rig, row, cause):
    before = stored(rig)
    with pytest.raises(Invalid, match=f"nothing was imported; lab.csv, line 3: {cause}"):
        run(rig, f"name,role,team,unix_user\nada,lead,vision,\n{row}\n")
    assert stored(rig) == before


def test_a_team_is_the_same_in_any_case(rig):
    run(rig, LAB)
    report = run(rig, "name,team\ndee,Vision\neve,NLP\nfay,nlp")
    assert [user.team for user in report.users] == ["vision", "NLP", "NLP"]
    assert set(rig.state.directory.teams) == {"vision", "speech", "NLP"}


def test_an_account_of_the_same_name_is_linked_only_on_request_and_not_after_an_unlinking(rig):
    assert run(rig, "name\ndaemon").users[0].unix_user is None
    assert run(rig, "name\ndaemon", link=True).users[0].unix_user == "daemon"
    rig.run(users.change_user, "daemon", users.UserChange(unix_user=None))
    assert run(rig, "name\ndaemon", link=True).users[0].unix_user is None


def test_an_admin_gets_no_token_of_someone_whom_a_node_trusts_in_their_place(rig):
    run(rig, LAB)
    rig.state.directory.runs_as_root = False
    rig.run(server_settings.change_settings, {"trusted_users": "ada"})
    with pytest.raises(Invalid, match=r"line 2: .* does not trust bob"):
        run(rig, LAB, caller=BOB, tokens=True)
