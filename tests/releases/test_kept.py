"""The databases of earlier versions open whole."""

import json

import pytest

from dibs.store.schema import REVISION
from tests.releases.keep import HERE, answers, open_copy

pytestmark = pytest.mark.sqlite_only


def as_far_as(kept, now):
    """Replies may gain fields."""
    if isinstance(kept, dict) and isinstance(now, dict):
        return {name: as_far_as(kept[name], now[name]) for name in now if name in kept}
    if isinstance(kept, list) and isinstance(now, list) and len(kept) == len(now):
        return [as_far_as(*pair) for pair in zip(kept, now, strict=True)]
    return now


def test_this_version_of_the_schema_is_kept():
    assert (HERE / f"{REVISION}.db").exists(), "run: python -m tests.releases.keep"


@pytest.mark.parametrize("database", sorted(HERE.glob("*.db")), ids=lambda path: path.stem)
def test_a_kept_database_gives_the_same_answers_and_its_waiting_job_runs(idle_team, database):
    kept = json.loads(database.with_suffix(".json").read_text())
    lab = open_copy(idle_team, database)
    del kept["answers"]["/api/v1/settings"]["launcher"]  # a default, which is not stored
    kept["answers"]["/api/v1/settings"].pop("require_token", None)
    assert as_far_as(kept["answers"], answers(lab, kept["ids"])) == kept["answers"]
    owner = lab.holding(kept["token"])
    owner.post("/api/v1/groups/held/release")
    assert owner.output(kept["ids"][-1]) == "grüß 3\n"
