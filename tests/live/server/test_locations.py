"""A home knows where its database and its logs are, whatever chose them."""

import json
import os
import shutil
from pathlib import Path

import pytest

from dibs.home import Home
from dibs.model.errors import Invalid
from dibs.server import locations
from dibs.server.options import configured_in, load_options
from tests.support.counted import COUNTED, main_pid
from tests.support.homes import other_disk
from tests.support.lab import eventually
from tests.support.programs.postgres import PASSWORD
from tests.support.sql import sql

pytestmark = pytest.mark.sqlite_only


def test_the_database_and_the_logs_are_found_after_a_stop_and_the_way_back_is_told(lab):
    first = lab.wait(lab.submit("echo", "first"))["job_id"]
    other, logs = lab.folder / "other.db", lab.folder / "logs"
    said = lab.dibs("server", "restart", "--db", other, "--log-dir", logs).stderr
    assert f"`dibs server restart --db {lab.db}` goes back" in said
    lab.dibs("run", "--name", "second", "--", "echo", "second")
    said = lab.dibs("server", "stop").stderr
    assert ("DIBS_DB" in said, "DIBS_LOG_DIR" in said) == (False, False)
    assert lab.dibs("logs", "second").stdout == "second\n"
    lab.dibs("server", "stop")

    other.unlink()
    assert f"{other}, which this home has used, is missing" in lab.dibs("list", code=1).stderr
    assert not other.exists()
    assert lab.start("--db", lab.db).log(first) == b"first\n"


def test_logs_follow_a_new_folder_on_another_disk_also_while_they_are_written(lab):
    ended = lab.wait(lab.submit("echo", "ended"))["job_id"]
    script = f"echo before; trap 'echo after' EXIT; {COUNTED}"
    running, deleted = (lab.submit("sh", "-c", script, gate, 0) for gate in ("gate", "never"))
    main_pid(lab, running), main_pid(lab, deleted)
    (lab.home / "logs" / "notes.txt").write_text("mine")
    with other_disk() as far:
        for folder in (lab.folder / "near", far):
            lab.stop()
            lab.start("--log-dir", folder)
            assert (lab.log(ended), lab.log(running)) == (b"ended\n", b"before\n")
        lab.cancel(deleted)
        lab.call("DELETE", f"/api/v1/jobs/{lab.wait(deleted)['job_id']}")
        lab.open_gate()
        assert lab.output(running) == "before\nafter\n"
        eventually(lambda: os.listdir(lab.home / "logs") == ["notes.txt"], "the logs to move")
        eventually(lambda: not list(far.glob(f"{deleted}*")))
        assert (lab.log(running), os.listdir(lab.folder / "near")) == (b"before\nafter\n", [])


def test_snapshots_of_other_accounts_leave_var_tmp_without_their_variables(team, needs):
    needs(os.geteuid() == 0, "root, which alone runs jobs as other accounts")
    job = team.wait(team.submit("true"))["job_id"]
    team.stop()
    ((installation,),) = team.sql("SELECT value FROM meta WHERE key = 'installation'")
    name = f"dibs-snapshots-{json.loads(installation)}"
    old, new = (Path(root, name, f"{job}.1", "config") for root in ("/var/tmp", "/var/lib"))
    old.mkdir(parents=True)
    try:
        for file in ("config.json", "config.env"):
            (old / file).touch()
        team.start()
        eventually(lambda: os.listdir(new) == ["config.json"], "its variables to be erased")
        assert not old.parent.exists()
    finally:
        shutil.rmtree(old.parents[1])


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in ("DIBS_DB", "DIBS_LOG_DIR"):
        monkeypatch.delenv(name, raising=False)
    (made := Home(str(tmp_path / "home"))).create()
    return made


def serve(home, **flags):
    """The database that a server would use, which the home then remembers."""
    options = load_options(home, flags)
    with open(options.database, "w") as file:
        file.write("some jobs")
    used = {"db": options.database, "log_dir": options.log_dir}
    locations.remember(home, used, configured_in(home))
    return os.path.basename(options.database)


def test_the_latest_choice_counts_whether_a_flag_or_config_toml_made_it(home, tmp_path):
    config = tmp_path / "home" / "config.toml"
    config.write_text('db = "a.db"')
    assert [serve(home), serve(home, db=f"{tmp_path}/b.db"), serve(home)] == [
        "a.db",
        "b.db",
        "b.db",
    ]
    config.write_text('db = "c.db"')
    assert serve(home) == "c.db"
    config.unlink()
    assert serve(home) == "c.db"


def test_a_home_that_is_moved_uses_its_own_files_and_misses_its_own_database(home, tmp_path):
    serve(home)
    os.rename(home.path, (moved := Home(str(tmp_path / "moved"))).path)
    options = load_options(moved, {})
    assert (options.database, options.log_dir) == (moved.database, moved.logs)
    os.truncate(moved.database, 0)
    with pytest.raises(Invalid, match="is missing or empty"):
        load_options(moved, {})


def test_an_emptied_postgresql_database_is_left_empty_for_its_restore(idle, postgres):
    name = (url := postgres.new_database()).rpartition("/")[2]
    idle.start("--db", url).stop()
    postgres.drop(url)
    sql(postgres.url("postgres"), f"CREATE DATABASE {name}")
    refusal = idle.dibs("list", code=1).stderr
    assert ("is missing or empty" in refusal, PASSWORD in refusal) == (True, False)
    assert sql(url, "SELECT * FROM pg_tables WHERE schemaname = 'public'") == []
