"""How a sweep's values are split, and which filled-in jobs are refused."""

import json

import click
import pytest

from dibs.cli.jobs.options import sweep_options
from dibs.control.drafting import sweeps
from dibs.control.drafting.spec import Context, draft_submission
from dibs.model.errors import Invalid, Rejected
from dibs.model.job import Payload
from dibs.model.settings import Settings
from dibs.model.submission import Submission
from tests.support.programs.predictor import CLOUD_CONFIG

CONTEXT = Context(Settings(), "/", has_cluster=True)
TRUE = {"command": ["true"]}


def values_of(listed):
    command = click.command()(sweep_options(lambda sweep, **_: sweep["v"]))
    return command.main(["--sweep", f"v={listed}"], standalone_mode=False)


def drafts(config=None, variables=None, **options):
    files = {"config.json": config and json.dumps(config), "config.env": variables}
    if files := {name: text for name, text in files.items() if text}:
        options |= {"config_name": "c", "config_files": files}
    submission = Submission(**options)
    draft = draft_submission(submission, CONTEXT)
    return sweeps.expand(draft, submission, CONTEXT) if submission.makes_group else [draft]


@pytest.mark.parametrize(
    "values",
    [
        ["[64,64]", "[128,128]"],
        ["(0.9,0.99)", "(0.8, [1,2])", "none"],
        ['{"a": [1,2], "b": "],"}', "{}"],
        ['"a, b"', "'it's, ok'", '"say \\"x, y\\""'],
        ["it's", "dogs'", '5"', "that's"],
        [r"\[INFO\]", r"\d"],
        ["", "a"],
    ],
    ids=",".join,
)
def test_only_commas_outside_brackets_and_quotes_part_values(values):
    assert values_of(",".join(values)) == values


def test_a_backslash_makes_a_comma_or_a_lone_bracket_plain():
    assert values_of(r"a\,b,[1\,2]") == ["a,b", "[1,2]"]
    assert values_of(r":\),\'tis,\[0\,1\)") == [":)", "'tis", "[0,1)"]


@pytest.mark.parametrize(
    ("listed", "cause"),
    [
        ("[64,64],[128", r"its \[ is never closed"),
        ("64,64]", "its ] closes no bracket"),
        ("[0,1),2", r"its \) closes no bracket"),
        ('"a,b', 'its " is never closed'),
    ],
)
def test_an_unbalanced_list_is_refused_with_the_cause(listed, cause):
    with pytest.raises(click.BadParameter, match=cause):
        values_of(listed)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (
            {
                "config": TRUE | {"{k}": "auto"},
                "sweep": {"k": ["mixed_precision", "num_processes"]},
            },
            "with k='num_processes', the key '{k}' becomes num_processes",
        ),
        ({"config": TRUE | {"{k}": 2}, "sweep": {"k": ["--num_processes"]}}, "reads once"),
        ({"config": TRUE | {"_{k}": 1, "config": 1}, "sweep": {"k": ["metadata"]}}, "reads once"),
        ({"config": TRUE | {"{k}": 1, "--lr": 2}, "sweep": {"k": ["a", "lr"]}}, "'lr' twice"),
        (
            {
                "config": TRUE,
                "env": {"ACCELERATE_EXTRA_ARGS": "{k}"},
                "sweep": {"k": ["a", "it's"]},
            },
            "cannot be split into words",
        ),
        ({"config": TRUE, "inherited_env": {"ACCELERATE_EXTRA_ARGS": '"'}}, "cannot be split"),
        ({"config": TRUE, "variables": "ACCELERATE_EXTRA_ARGS='\"'"}, "cannot be split"),
        (
            {"variables": "TRAINER_EXTRA_ARGS='--{k} --config=x'", "sweep": {"k": ["_metadata"]}},
            "reads once",
        ),
        ({"command": ["echo", "{k}" * 40], "sweep": {"k": ["a", "b" * 4000]}}, "over 128 KiB"),
        ({"command": ["{k}"], "image": "a", "sweep": {"k": ["a", "\U0010ffff"]}}, "not UTF-8"),
        (
            {
                "config": CLOUD_CONFIG | {"pretrained_model_name_or_path": "{k}"},
                "target": "cloud",
                "sweep": {"k": ["lab/base", "/models/base"]},
            },
            "with k='/models/base'",
        ),
        (
            {"config": {"output_dir": "{a}", "lr": "{b}"}, "sweep": {"a": [1, 2], "b": [1, 2]}},
            "put {b} in the config's output_dir",
        ),
        ({"config": {"lr": "{b}"}, "sweep": {"b": [1, 2]}}, "share the default output_dir"),
    ],
)
def test_a_job_that_could_not_run_as_it_is_filled_in_is_refused(options, cause):
    with pytest.raises((Invalid, Rejected)) as refusal:
        drafts(**options)
    assert cause in str(refusal.value)


def test_other_keys_and_the_variables_beside_a_config_are_filled_in():
    config = {"{k}": "auto", "output_dir": "{env:OUT}"}
    made = drafts(config, "OUT=out/{k}", sweep={"k": ["a", "b"]})
    payloads = [Payload(**json.loads(draft.payload)) for draft in made]
    assert [payload.config_env for payload in payloads] == [{"OUT": "out/a"}, {"OUT": "out/b"}]
    assert json.loads(payloads[1].config_files["config.json"])["b"] == "auto"
