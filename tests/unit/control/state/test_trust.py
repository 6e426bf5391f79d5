"""A server or a worker that is not root runs only the jobs of those whom its owner trusts."""

from types import SimpleNamespace

import pytest

from dibs.control.drafting.config_files import ConfigFolder
from dibs.control.jobs import admission, previews
from dibs.control.people import tokens, users
from dibs.control.policy import server_settings
from dibs.control.services.streams.ways_in import commands_to_reach
from dibs.control.state.bulk.steps import at_once
from dibs.model.errors import Forbidden, Invalid, NotFound
from dibs.model.node import Node
from dibs.model.states import Status
from dibs.model.workers import Facts, Presence, Worker
from tests.support.rig import ALICE, BOB, NoWorkers, Rig

RUNNING, PENDING = Status.RUNNING, Status.PENDING


@pytest.fixture
def as_account(monkeypatch):
    """Sets whether the next server is root."""

    def choose(root):
        uid = 0 if root else 1000
        monkeypatch.setattr(
            "dibs.control.state.user_directory.os", SimpleNamespace(geteuid=lambda: uid)
        )

    return choose


@pytest.fixture
def rig(tmp_path, as_account, monkeypatch):
    as_account(root=False)
    ready = Presence(connected=True, ready=True)
    monkeypatch.setattr(NoWorkers, "presence", lambda *_: ready, raising=False)
    monkeypatch.setattr(NoWorkers, "start", lambda *_: None, raising=False)
    return Rig(tmp_path, "a100:4", trusted_users=None)


def join(rig, name="w", **facts):
    node = Node(name=name, resources={"cpu": 8000})
    known = Facts(instance=name, boot="b", persistent=True, **{"account": "wanda"} | facts)
    worker = Worker(id=name, name=name, digest="", created_at=0, node=node, facts=known)
    rig.do(lambda state: state.fleet.store(worker))


def why(rig, job):
    return rig.state.scheduler.explain(job)


def trust(rig, names, caller=ALICE):
    rig.run(server_settings.change_settings, {"trusted_users": names}, caller=caller)


def test_anothers_job_waits_until_the_owner_types_the_line_that_its_reason_gives(rig):
    ada = rig.add_user("ada")
    booking = rig.drafts(booking=True, gpus=1, time_limit="1h")
    jobs = (
        rig.submit(),
        rig.submit(BOB),
        rig.run(admission.admit, booking, None, caller=ada).jobs[0].id,
    )
    assert rig.statuses(*jobs) == [RUNNING, PENDING, PENDING]
    assert why(rig, jobs[1]).code == "untrusted"
    assert why(rig, jobs[1]).remedy.endswith("dibs limits set trusted_users=bob")
    trust(rig, "bob")
    assert rig.statuses(*jobs) == [RUNNING, RUNNING, PENDING]
    assert why(rig, jobs[2]).remedy.endswith("dibs limits set trusted_users=bob,ada")
    trust(rig, "all")
    assert rig.statuses(*jobs) == [RUNNING] * 3


def test_trust_that_is_taken_back_leaves_a_running_job_but_no_new_command_beside_it(rig):
    trust(rig, "bob")
    job = rig.job(rig.submit(BOB))
    assert "exec" in commands_to_reach(rig.state, BOB, job)
    trust(rig, rig.add_user("ada").name)
    assert (job.status, list(commands_to_reach(rig.state, BOB, job))) == (RUNNING, ["forward"])


def test_a_dry_run_gives_the_reason_and_the_cloud_needs_no_trust(rig):
    assert (
        at_once(previews.preview(rig.state, BOB, rig.drafts(command=["true"]))).reason.code
        == "untrusted"
    )
    assert rig.statuses(rig.submit(BOB, target="cloud")) == [RUNNING]


def test_a_running_job_goes_on_without_trust_and_across_a_restart(rig):
    trust(rig, "bob")
    running = rig.submit(BOB, gpus=4)
    waiting = rig.submit(BOB)
    rig.run(server_settings.reset_setting, "trusted_users")
    rig.restart()
    assert (rig.statuses(running), rig.backend.stops) == ([RUNNING], [])
    rig.end(running)
    assert why(rig, waiting).code == "untrusted"


def test_only_the_owner_gives_trust_and_only_to_users_who_exist(rig):
    trust(rig, "bob")
    with pytest.raises(Forbidden, match=f"only {ALICE.name} can"):
        trust(rig, "all", BOB)
    with pytest.raises(Forbidden):
        rig.run(server_settings.reset_setting, "trusted_users", caller=BOB)
    with pytest.raises(NotFound, match="did you mean 'bob'"):
        trust(rig, "bobb")
    with pytest.raises(Invalid, match="trusted_users: "):
        trust(rig, "bob; ada")


@pytest.mark.parametrize(
    ("facts", "runs"),
    [
        ({}, False),
        ({"trust": ("bob",)}, False),
        ({"account": None}, False),
        ({"trust": ("bob", "ada")}, True),
        ({"trust": ("all",)}, True),
        ({"account": "daemon"}, True),
        ({"runs_as_root": True}, True),
    ],
)
def test_a_worker_takes_the_job_if_it_is_root_or_hers_or_trusts_her(rig, facts, runs):
    ada = rig.run(users.add_user, users.NewUser("ada", unix_user="daemon"))[0]
    job = rig.submit(ada, gpus=0, target="worker")
    join(rig, **facts)
    assert rig.statuses(job, rig.submit(gpus=0, target="worker")) == [
        RUNNING if runs else PENDING,
        RUNNING,
    ]
    if not runs:
        assert why(rig, job).remedy.endswith("`dibs worker` on w: --trust ada")


def test_a_job_that_waited_under_a_root_server_stays_off_a_worker_that_joins(rig, as_account):
    as_account(root=True)
    rig.restart()
    ada = rig.add_user("ada")
    job = rig.submit(ada, gpus=0, target="worker")
    join(rig, account="daemon")
    assert why(rig, job).code == "untrusted"
    rig.run(users.change_user, "ada", users.UserChange(unix_user="daemon"))
    assert rig.statuses(job) == [RUNNING]


def test_a_job_that_the_server_will_not_run_goes_to_a_node_that_will(rig):
    job = rig.submit(BOB, gpus=0)
    join(rig, "wary")
    assert "nor may it run on wary" in why(rig, job).message
    join(rig, "open", trust=("bob",))
    assert rig.job(job).attempts[0].nodes == ("open",)


@pytest.mark.parametrize(
    "use_case",
    [
        (server_settings.change_settings, {"launcher": "sh"}),
        (server_settings.change_settings, {"config_cwd": "/tmp"}),
        (server_settings.change_settings, {"config_env_file": "/tmp/env"}),
        (server_settings.reset_setting, "launcher"),
        (tokens.create, ALICE.name, None, None),
        (tokens.create, "ada", None, None),
        (users.add_user, users.NewUser("not-yet")),
        (users.add_user, users.NewUser("twin", unix_user="daemon")),
        (users.change_user, "bob", users.UserChange(unix_user="daemon")),
        (users.change_user, "ada", users.UserChange(unix_user="bin")),
    ],
)
def test_an_admin_cannot_act_as_someone_whom_a_node_trusts_instead(rig, use_case):
    rig.add_user("ada")
    trust(rig, "bob")
    join(rig, account="daemon", trust=("ada", "not-yet"))
    with pytest.raises(Forbidden, match="w runs jobs as daemon, who does not trust bob"):
        rig.run(*use_case, caller=BOB)
    join(rig, account="daemon", trust=("bob",))
    rig.run(*use_case, caller=BOB)


def test_an_admin_who_is_not_trusted_still_manages_other_people_and_settings(rig):
    rig.run(users.add_user, users.NewUser("eve", unix_user="daemon"), caller=BOB)
    for name in ("eve", "bob"):
        assert rig.run(tokens.create, name, None, None, caller=BOB)[1].name == name
    rig.run(server_settings.change_settings, {"max_attempts": 7}, caller=BOB)
    with pytest.raises(Forbidden, match="box runs jobs as"):
        rig.run(tokens.create, ALICE.name, None, None, caller=BOB)


def test_a_config_takes_in_only_public_files_for_someone_who_is_not_trusted(idle_team):
    lab = idle_team
    folder = lab.write_config("c", {"command": ["true"], "data_backend_config": "data.json"})
    (data := lab.work / "data.json").write_text("[]")

    def taken(trusted):
        configs = ConfigFolder(str(folder.parent), trusted=trusted)
        return len(configs.snapshot("c", str(lab.work), {})[1]) == 2

    for file_mode, folder_mode, public in (
        (0o644, 0o755, True),
        (0o600, 0o755, False),
        (0o644, 0o700, False),
    ):
        data.chmod(file_mode)
        lab.work.chmod(folder_mode)
        assert (taken(trusted=False), taken(trusted=True)) == (public, True)
