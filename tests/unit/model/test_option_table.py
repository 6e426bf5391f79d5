"""The table of job options agrees with all that follows from it."""

import runpy
import typing

import pytest
from msgspec import json, structs

import dibs
from dibs.control.drafting import resources
from dibs.model.errors import Invalid
from dibs.model.job import JobSpec, Payload
from dibs.model.options import NEEDS_KEEPER, OPTIONS, TARGETS, canonical_target
from dibs.model.people import MAX_PRIORITY
from dibs.model.resources import Target
from dibs.model.submission import JobOptions, Submission
from tests.support.lab import ROOT


def test_the_generated_files_are_up_to_date():
    generated = runpy.run_path(str(ROOT / "scripts/generate_options.py"))["generated"]()
    stale = [path.name for path, text in generated.items() if path.read_text() != text]
    assert stale == [], "run scripts/generate_options.py"


def test_the_stub_states_the_types_that_are_built_at_run_time():
    stub = runpy.run_path(str(ROOT / "src/dibs/option_types.pyi"))
    assert structs.fields(stub["JobOptions"]) == structs.fields(JobOptions)
    assert typing.get_type_hints(stub["SubmitOptions"]) == typing.get_type_hints(dibs.SubmitOptions)


def test_each_option_that_is_copied_has_a_field_to_go_to():
    fields = {"spec": JobSpec.__struct_fields__, "payload": Payload.__struct_fields__}
    copied = [option for option in OPTIONS.values() if option.store != "code"]
    assert [option.name for option in copied if option.field not in fields[option.store]] == []


def test_no_secret_is_copied_to_the_spec_which_is_kept_for_good():
    assert [o.name for o in OPTIONS.values() if (o.secrecy, o.store) == ("secret", "spec")] == []


def test_whatever_can_choose_the_code_that_runs_is_declared_to():
    altering = {o.name for o in OPTIONS.values() if o.store == "spec" and o.alters_code}
    assert altering >= {"cwd", "pass_env", "umask"}


def test_the_table_agrees_with_the_modules_that_it_may_not_import():
    assert OPTIONS["priority"].kind.bounds == (0, MAX_PRIORITY)
    assert set(map(canonical_target, TARGETS)) == set(Target)
    assert {target for option in OPTIONS.values() for target in option.not_on} <= set(Target)


def test_a_request_encodes_only_what_it_states_so_a_new_option_changes_no_digest():
    request = Submission(command=["true"], target="kubeflow", time_limit=None, no_wait=False)
    assert json.encode(request, order="sorted") == (
        b'{"command":["true"],"target":"kubeflow","time_limit":null}'
    )


def test_a_target_refuses_a_stored_option_that_it_does_not_honour_even_if_unstated(monkeypatch):
    monkeypatch.setitem(OPTIONS, "grace", OPTIONS["grace"]._replace(not_on=NEEDS_KEEPER))
    plain, patient = (JobSpec(command=("x",), cwd="/", **own) for own in ({}, {"grace": 99.0}))
    resources.refuse_unhonoured(Target.KUBERNETES, plain, JobOptions(nice=5))
    with pytest.raises(Invalid, match="grace is not for jobs in a Pod"):
        resources.refuse_unhonoured(Target.KUBERNETES, patient, JobOptions())


@pytest.mark.parametrize("target", [Target.KUBERNETES, Target.CLOUD])
def test_a_run_option_that_only_keepers_know_is_refused_elsewhere_even_as_zero(monkeypatch, target):
    known = resources._TAKEN_WITHOUT_KEEPER - {"umask"}
    monkeypatch.setattr(resources, "_TAKEN_WITHOUT_KEEPER", known)
    resources.refuse_unhonoured(target, JobSpec(command=(), cwd=""), JobOptions())
    with pytest.raises(Invalid, match="umask is not for"):
        resources.refuse_unhonoured(target, JobSpec(command=(), cwd="", umask=0), JobOptions())
