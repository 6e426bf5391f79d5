"""Retrying a job whose environment has been erased."""

import pytest
from msgspec import json
from msgspec.structs import replace

from dibs.control.drafting import reruns
from dibs.model.errors import Forbidden, WrongState
from dibs.model.job import Payload
from dibs.model.submission import JobOptions
from tests.support.rig import ALICE, BOB, Rig

MINE = JobOptions(inherited_env={"PATH": "/mine", "LR": "the shell's own"})


def completed(rig, **options):
    rig.end(job := rig.submit(**options))
    assert not rig.job(job).has_environment
    return rig.job(job)


def test_it_gets_the_new_environment_and_says_what_it_has_lost(tmp_path):
    rig = Rig(tmp_path)
    job = completed(rig, env={"LR": "1"}, inherited_env={"OLD": "x"}, notify=["json://127.0.0.1"])
    with pytest.raises(WrongState, match="give these again: --env LR=VALUE"):
        reruns.check(ALICE, job, MINE)
    reruns.check(ALICE, job, options := replace(MINE, env={"LR": "2"}))
    draft = reruns.draft(job, options, rig.context(options), False)
    assert json.decode(draft.payload, type=Payload).environment == {"PATH": "/mine", "LR": "2"}
    assert (draft.retry_of, draft.spec.notify) == (job.id, ())
    assert "--notify URLs were erased" in draft.warnings[1]


def test_it_is_refused_where_it_would_run_something_else_or_leak_an_admins_environment(tmp_path):
    rig = Rig(tmp_path)
    plain = completed(rig)
    config = completed(rig, config_name="c", config_files={"config.json": '{"command": ["true"]}'})
    for job, options, cause in (
        (plain, JobOptions(), "gives it yours"),
        (config, MINE, "submit 'c' anew"),
        (replace(plain, spec=replace(plain.spec, script_bytes=9)), MINE, "--script FILE"),
        (replace(plain, spec=replace(plain.spec, snapshot_of="/code")), MINE, "--snapshot"),
    ):
        with pytest.raises(WrongState, match=cause):
            reruns.check(ALICE, job, options)
    with pytest.raises(Forbidden, match=f"only {ALICE.name} can retry it"):
        reruns.check(BOB, plain, MINE)
