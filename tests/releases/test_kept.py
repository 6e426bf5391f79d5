"""The databases of earlier versions open whole."""

import json
import shutil

import psycopg
import pytest

from dibs.store.postgres.copy import _copy
from dibs.store.postgres.dialect import engine_over
from dibs.store.schema import REVISION
from dibs.store.sqlite.files import open_engine
from tests.releases import schema_0006
from tests.releases.keep import HERE, answers, open_copy, start
from tests.support.team import team_lab
from tests.unit.store.test_store import migrate_to


def as_far_as(kept, now):
    """Replies may gain fields."""
    if isinstance(kept, dict) and isinstance(now, dict):
        return {name: as_far_as(kept[name], now[name]) for name in now if name in kept}
    if isinstance(kept, list) and isinstance(now, list) and len(kept) == len(now):
        return [as_far_as(*pair) for pair in zip(kept, now, strict=True)]
    return now


def test_this_version_of_the_schema_is_kept():
    assert (HERE / f"{REVISION}.db").exists(), "run: python -m tests.releases.keep"


@pytest.mark.sqlite_only
@pytest.mark.parametrize("database", sorted(HERE.glob("*.db")), ids=lambda path: path.stem)
def test_a_kept_database_gives_the_same_answers_and_its_waiting_job_runs(idle_team, database):
    check_whole(open_copy(idle_team, database), database)


@pytest.mark.postgres_only
def test_the_first_releases_database_opens_whole_on_postgresql_too(postgres, tmp_path):
    url, file = postgres.new_database(), open_engine(shutil.copy(HERE / "0006.db", str(tmp_path)))
    engine = engine_over(lambda: psycopg.connect(url))
    with file.connect() as source, engine.begin() as target:
        migrate_to("0006", target)
        for table in schema_0006.metadata.sorted_tables:
            _copy(table, source, target)
    file.dispose()
    engine.dispose()
    with team_lab(url) as lab:
        check_whole(start(lab), HERE / "0006.db")


def check_whole(lab, database):
    kept = json.loads(database.with_suffix(".json").read_text())
    del kept["answers"]["/api/v1/settings"]["launcher"]  # a default, which is not stored
    kept["answers"]["/api/v1/settings"].pop("require_token", None)
    assert as_far_as(kept["answers"], answers(lab, kept["ids"])) == kept["answers"]
    owner = lab.holding(kept["token"])
    (found,) = owner.get("/api/v1/dashboard/jobs", q="GREETING lr=3")["rows"]
    assert found["job"]["job_id"] == kept["ids"][-1]
    owner.post("/api/v1/groups/held/release")
    assert owner.output(kept["ids"][-1]) == "grüß 3\n"
