"""Until someone sets `local_job_max_concurrent`, it counts only training configs."""

import json
import shutil
from contextlib import closing

import psycopg
import pytest
from msgspec import structs

from dibs.backends.protocol import Backends
from dibs.control.loop.controller import Controller
from dibs.control.policy import server_settings
from dibs.model.settings import show_settings
from dibs.model.states import Status
from dibs.store import Store
from dibs.store.postgres.dialect import engine_over
from dibs.store.sqlite.files import open_engine
from tests.releases.keep import HERE
from tests.support.rig import HandClock, NotingBackend, NoWorkers, Rig
from tests.support.sql import sql
from tests.unit.store.test_store import migrate_to

CAP = "local_job_max_concurrent"
CONFIG = {"config_name": "c", "config_files": {"config.json": '{"command": ["true"]}'}}
RUNNING, PENDING = Status.RUNNING, Status.PENDING


def commands_that_start(rig):
    return rig.statuses(*[rig.submit() for _ in range(4)]).count(RUNNING)


def shown(rig):
    return structs.asdict(show_settings(rig.state.settings, 8))


def test_four_commands_run_on_four_gpus(tmp_path):
    rig = Rig(tmp_path, "a100:4")
    assert commands_that_start(rig) == 4
    assert (shown(rig)[CAP], shown(rig)["local_job_cap_counts"]) == (1, "training_configs")


def test_configs_run_one_at_a_time_and_commands_neither_count_nor_wait(tmp_path):
    rig = Rig(tmp_path, "a100:4")
    jobs = [rig.submit(), rig.submit(**CONFIG), rig.submit(**CONFIG), rig.submit()]
    assert rig.statuses(*jobs) == [RUNNING, RUNNING, PENDING, RUNNING]
    reason = rig.state.scheduler.explain(jobs[2])
    assert (reason.code, reason.blockers) == ("local_job_limit", (jobs[1],))
    assert "1 GPU job from a training config at a time" in reason.message
    rig.end(jobs[1])
    assert rig.statuses(jobs[2]) == [RUNNING]


def test_a_config_that_starves_behind_another_keeps_no_gpu_idle(tmp_path):
    rig = Rig(tmp_path, "a100:4")
    first, second = rig.submit(**CONFIG), rig.submit(**CONFIG)
    rig.wait(7200)
    assert commands_that_start(rig) == 3
    rig.end(first)
    assert rig.statuses(second) == [RUNNING]


@pytest.mark.parametrize("configured", [False, True])
def test_once_it_is_set_even_to_one_it_counts_commands(tmp_path, configured):
    rig = Rig(tmp_path, "a100:4", **({CAP: 1} if configured else {}))
    if not configured:
        rig.run(server_settings.change_settings, {CAP: 1})
    assert (commands_that_start(rig), shown(rig)["local_job_cap_counts"]) == (1, "gpu_jobs")


def test_a_reply_that_is_sent_back_sets_only_what_it_changed(tmp_path):
    rig = Rig(tmp_path, "a100:4")
    rig.run(server_settings.change_settings, shown(rig) | {"max_concurrent": 9})
    assert rig.state.stored_settings == {"max_concurrent": 9}


@pytest.fixture
def released_schema(tmp_path, database_kind, request):
    """Where an empty database of schema 0006 is."""
    if database_kind == "postgresql":
        path = request.getfixturevalue("postgres").new_database()
        engine = engine_over(lambda: psycopg.connect(path))
    else:
        engine = open_engine(path := str(tmp_path / "old.db"))
    with engine.begin() as connection:
        migrate_to("0006", connection)
    engine.dispose()
    return path


@pytest.mark.both_databases
@pytest.mark.parametrize(
    ("stored", "configured", "before_reset", "after_reset"),
    [({}, {}, 1, 4), ({}, {CAP: None}, 4, 4), ({}, {CAP: 2}, 2, 2), ({CAP: 3}, {}, 3, 4)],
)
def test_an_older_database_keeps_its_meaning_until_the_cap_is_reset(
    tmp_path, released_schema, stored, configured, before_reset, after_reset
):
    facts = f"('installation', '\"0123456789abcdef\"'), ('settings', '{json.dumps(stored)}')"
    sql(released_schema, f"INSERT INTO meta VALUES {facts}")
    rig = Rig(tmp_path, "a100:4", released_schema, **configured)
    jobs = [rig.submit() for _ in range(4)]
    assert rig.statuses(*jobs).count(RUNNING) == before_reset
    rig.run(server_settings.reset_setting, CAP)
    rig.restart()
    assert rig.statuses(*jobs).count(RUNNING) == after_reset


@pytest.mark.sqlite_only
def test_the_released_database_keeps_a_cap_that_counts_commands(tmp_path):
    with closing(Store.open(shutil.copy(HERE / "0006.db", str(tmp_path)))) as store:
        local = NotingBackend("a100:4")
        backends = Backends(local.files, local, NoWorkers())
        settings = Controller(store, backends, HandClock(), {}).state.settings
    assert settings.local_job_max_concurrent == 1
