"""A Unix account that takes a removed one's name does not become that one's user."""

import asyncio
import os
import pwd
import time

import pytest

from dibs.control.people import account_marks, imports, users
from dibs.control.people.imports import ImportForm
from dibs.control.people.roster import read_roster
from dibs.control.people.users import NewUser, UserChange
from dibs.control.policy import server_settings
from dibs.control.services.people import account_watch
from dibs.control.services.people.authentication import Authenticator, Credentials, Peer
from dibs.model.errors import Rejected, Unauthenticated
from dibs.model.people import User
from tests.support.rig import Rig
from tests.support.services import Served


class Machine:
    """Accounts in a passwd file, which is changed as `useradd` does it, and in a directory."""

    def __init__(self, path):
        self.path, self.listed, self.directory = path, {}, {}
        self.backup = path.with_name("passwd-")
        self.change(root=0, nobody=65534)

    def change(self, **uids):
        """A uid of None removes the account."""
        time.sleep(0.015)  # files' times advance in ticks
        if self.path.exists():
            self.backup.write_text(self.path.read_text())
            os.utime(self.backup, (seconds := int(self.path.stat().st_mtime), seconds))
        self.listed = {name: uid for name, uid in (self.listed | uids).items() if uid is not None}
        lines = (f"{name}:x:{uid}:{uid}::/:/bin/sh\n" for name, uid in self.listed.items())
        (new := self.path.with_name("passwd+")).write_text("".join(lines))
        os.replace(new, self.path)

    def by_name(self, name):
        uid = (self.directory | self.listed)[name]
        return pwd.struct_passwd((name, "x", uid, uid, "", "/", "/bin/sh"))

    def by_uid(self, uid):
        names = {number: name for name, number in (*self.directory.items(), *self.listed.items())}
        return pwd.struct_passwd((names[uid], "x", uid, uid, "", "/", "/bin/sh"))


@pytest.fixture
def machine(tmp_path, monkeypatch):
    made = Machine(tmp_path / "passwd")
    made.change(ada=7001)
    made.directory["bo"] = 8001
    made.directory[pwd.getpwuid(os.geteuid()).pw_name] = os.geteuid()
    monkeypatch.setattr(account_marks, "PASSWD", str(made.path))
    monkeypatch.setattr(pwd, "getpwnam", made.by_name)
    monkeypatch.setattr(pwd, "getpwuid", made.by_uid)
    return made


@pytest.fixture
def rig(tmp_path, machine):
    made = Rig(tmp_path)
    for name in ("ada", "bo"):
        made.run(users.add_user, NewUser(name, "admin", unix_user=name))
    return made


def who_is(rig, uid):
    """Returns the user that an account gets in as. With no uid, it only looks at all accounts."""

    async def ask():
        loop = Served(rig).loop
        if uid is None:
            return await account_watch.review(loop, loop.state.directory.users.values())
        return (await Authenticator(loop).identify(Credentials(Peer(uid, False), {}))).user.name

    try:
        return asyncio.run(ask())
    finally:
        rig.restart()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ([{"ada": 7002}], "now has the uid 7002, not 7001"),
        ([{"ada": None}, {"ada": 7002}, {"cy": 7003}], "now has the uid 7002, not 7001"),
        ([{"ada": None}, {"ada": 7001}], "was removed and made again"),
        ([{"ada": None}, "look", {"ada": 7001}, {"cy": 7003}], "was removed;"),
    ],
)
def test_a_namesake_is_refused_until_an_admin_vouches_for_it(rig, machine, changes, cause):
    assert who_is(rig, 7001) == "ada"
    rig.settings["signup_groups"] = "lab"
    for change in changes:
        who_is(rig, None) if change == "look" else machine.change(**change)
    for _ in range(2):
        with pytest.raises(Unauthenticated, match=f"{cause}.* `dibs user relink ada`"):
            who_is(rig, machine.listed["ada"])
    for text, link in (("name\nada\n", True), ("name,unix_user\nada,ada\n", False)):
        roster, form = read_roster(text, "file"), ImportForm(text, link=link)
        report = rig.run(imports.apply, roster, imports.look_up_accounts(roster, link), form)
        assert (report.users[0].result, report.users[0].unix_user) == ("unchanged", None)
    rig.run(users.change_user, "ada", UserChange(unix_user="ada"))
    machine.change(dee=7004)
    assert who_is(rig, machine.listed["ada"]) == "ada"


def test_the_new_holder_can_become_another_user(rig, machine):
    machine.change(ada=7002)
    rig.run(users.add_user, NewUser("ada2", unix_user="ada"))
    assert who_is(rig, 7002) == "ada2"
    assert rig.state.directory.named("ada").lost_link.account == "ada"


def test_other_changes_and_an_outage_of_the_directory_unlink_nobody(rig, machine):
    machine.change(cy=7002)
    machine.change(cy=None)
    machine.path.write_text("")  # as an editor leaves it for a moment
    del machine.directory["bo"]
    who_is(rig, None)
    machine.directory |= {"bo": 8001, "ada": 7001}
    machine.change(ada=None)  # it has moved to the directory
    assert [who_is(rig, uid) for uid in (7001, 8001)] == ["ada", "bo"]


def test_a_backup_from_long_ago_unlinks_nobody_when_its_mode_is_changed(rig, machine):
    os.utime(machine.backup, (long_ago := time.time() - 3600, long_ago))
    time.sleep(0.015)
    machine.backup.chmod(0o600)
    with machine.path.open("a") as file:  # as tools do that keep no backup
        file.write("cy:x:7002:7002::/:/bin/sh\n")
    assert who_is(rig, 7001) == "ada"


@pytest.mark.parametrize("missing", ["ada:x:7001:7001::/:/bin/sh\n", "01:7001::/:/bin/sh\n"])
def test_a_file_that_is_met_half_written_unlinks_nobody(rig, machine, monkeypatch, missing):
    def look_up_once_it_is_whole(name):
        machine.path.write_text(whole)
        return machine.by_name(name)

    whole, ada = machine.path.read_text(), rig.state.directory.named("ada")
    time.sleep(0.015)
    machine.path.write_text(whole.removesuffix(missing))
    monkeypatch.setattr(pwd, "getpwnam", look_up_once_it_is_whole)
    assert account_marks.examine("ada", ada.account_mark) == ada.account_mark


def test_a_directorys_account_is_told_by_its_uid(rig, machine):
    machine.change(bo=7002)
    machine.change(bo=None)
    machine.directory["bo"] = 8002
    with pytest.raises(Unauthenticated, match="now has the uid 8002, not 8001"):
        who_is(rig, 8002)


def test_a_user_of_the_first_release_is_tied_to_the_account_as_it_is_first_seen(rig, machine):
    ada = rig.state.directory.named("ada")
    rig.do(lambda state: state.directory.store(User(ada.id, "ada", ada.level, unix_user="ada")))
    machine.change(ada=7002)
    assert who_is(rig, 7002) == "ada"
    machine.change(ada=7003)
    with pytest.raises(Unauthenticated, match="not 7002"):
        who_is(rig, 7003)


def test_an_account_that_had_gone_before_the_upgrade_is_not_the_one_that_is_made_later(
    rig, machine
):
    for user in map(rig.state.directory.named, ("ada", "bo")):
        unmarked = User(user.id, user.name, user.level, unix_user=user.name)
        rig.do(lambda state, unmarked=unmarked: state.directory.store(unmarked))
    machine.change(ada=None)
    away = {"bo": machine.directory.pop("bo")}
    who_is(rig, None)
    machine.change(ada=7001)
    machine.directory |= away
    with pytest.raises(Unauthenticated, match="made again"):
        who_is(rig, 7001)
    assert who_is(rig, 8001) == "bo"


def test_a_standby_whose_machine_has_other_accounts_unlinks_nobody(rig, machine, monkeypatch):
    monkeypatch.setattr(account_marks, "_host", lambda: "standby")
    machine.change(ada=None, bo=7002)
    who_is(rig, None)
    assert [user.unix_user for user in rig.state.directory.everyone()[-2:]] == ["ada", "bo"]
    assert who_is(rig, 7002) == "bo"


def test_waiting_jobs_start_neither_as_the_new_account_nor_as_the_default_one(rig, machine):
    def as_root():
        rig.state.directory.runs_as_root = True
        rig.run(server_settings.change_settings, {"cancel_settle_seconds": 0})

    as_root()
    first, waiting = rig.submit(), rig.submit(ada := rig.state.directory.named("ada"))
    machine.change(ada=7002)
    rig.end(first, exit_code=0)  # before the server has looked at the accounts
    assert rig.statuses(waiting) == ["pending"]
    rig.do(lambda state: users.note_accounts(state, [(ada, "was removed")]))
    assert rig.statuses(waiting) == ["pending"]
    with pytest.raises(Rejected, match="dibs user relink ada"):
        rig.submit(rig.state.directory.named("ada"))
    rig.run(users.change_user, "ada", UserChange(unix_user="ada"))
    assert rig.job(waiting).attempts[0].parts[0].account == "ada"
