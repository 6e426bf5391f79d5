"""What a launch is told of a job's output files and its script, and what is refused of them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dibs.control.drafting.spec import Context, draft_submission
from dibs.model.backend_messages import AttemptEnded, Ending
from dibs.model.errors import DibsError
from dibs.model.file_patterns import check_pattern, escaped, fill_pattern
from dibs.model.scripts import MAX_SCRIPT_BYTES
from dibs.model.settings import Settings
from dibs.model.submission import Submission
from dibs.model.text import bytes_to_wire
from tests.support.rig import Rig


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path, cpu_job_max_concurrent=None)
    rig.started = []
    rig.backend.start = rig.started.append
    return rig


def files(rig):
    return [(each.options.output, each.options.error) for each in rig.started]


@given(st.text("{}a:0/", min_size=1))
def test_any_text_can_be_written_as_a_pattern(text):
    assert fill_pattern(check_pattern(escaped(text) + "x"), {"a": "1"}) == text + "x"


def test_each_placeholder_is_filled_in_and_no_value_leads_into_another_folder(rig):
    rig.submit(gpus=0, at="+1h")
    pattern = "{name}/{number:03}-{group_number}-{index:02d}-{attempt}-{rank}-{node}-{m}-{{m}}"
    group, ids = rig.sweep(
        command=["x", "{m}"], array="7", sweep={"m": ["a/b", ".."]}, name="/etc", output=pattern,
        error="{id}.{group}.{user}",
    )  # fmt: skip
    user = rig.job(ids[0]).user
    assert files(rig) == [
        ("_etc/003-2-07-1-0-box-a_b-{m}", f"{ids[0]}.{group}.{user}"),
        ("_etc/004-2-07-1-0-box-__-{m}", f"{ids[1]}.{group}.{user}"),
    ]


def test_other_replicas_write_only_a_file_that_is_named_after_their_rank(rig):
    rig.submit(gpus=0, nodes=2, output="all", error="{rank}.err")
    assert files(rig) == [("all", "0.err"), (None, "1.err")]


def test_one_file_for_both_streams_takes_one_pipe(rig):
    rig.submit(gpus=0, output="{number}.out", error="./1.out")
    assert files(rig) == [("1.out", None)]


@pytest.mark.parametrize(
    ("options", "is_shared"),
    [
        ({"output": "out"}, True),
        ({"output": "{a}.out"}, True),
        ({"output": "{group_number}.out"}, True),
        ({"output": "{number}.out", "error": "{index}.err"}, True),
        ({"output": "{a}-{index}"}, False),
        ({"output": "{name}", "name": "{a}-{index}"}, False),
        ({"output": "{id}", "error": "/dev/null"}, False),
    ],
    ids=str,
)
def test_jobs_of_a_sweep_never_empty_each_others_file(rig, options, is_shared):
    drafts = rig.drafts(command=["x", "{a}"], sweep={"a": [1, 2]}, array="1-2", **options)
    assert [draft.spec.append_output for draft in drafts] == [is_shared] * 4
    assert any("share the file" in warning for warning in drafts[0].warnings) == is_shared


@pytest.mark.parametrize(
    ("script", "before"),
    [
        ("#!/bin/bash\nls", ["/bin/bash"]),
        ("#! /usr/bin/env\t-S python3 -u  \nls", ["/usr/bin/env", "-S python3 -u"]),
        ("\ufeff#!/bin/bash -l\r\nls\r\n", ["/bin/bash", "-l"]),
        ("#!/bin/bash\rls\r", ["/bin/bash"]),
        ("ls", ["/bin/sh"]),
    ],
)
def test_a_script_is_given_to_the_program_that_it_names(rig, script, before):
    rig.sweep(command=["{script}", "{{script}}"], script=script, array="1", env={"S": "{script}"})
    (launch,) = rig.started
    assert launch.command == (*before, launch.script.path, "{script}")
    assert launch.env["S"] == launch.script.path
    assert not {"\r", "\ufeff"} & set(launch.script.text)


def test_an_array_stores_its_script_once_and_has_it_after_a_restart(rig):
    _, ids = rig.sweep(command=["{script}"], script="echo {index}", array="1-3", gpus=1)
    assert len({rig.job(each).payload_digest for each in ids}) == 1
    rig.restart()
    end = AttemptEnded(ref=rig.started[0].ref, ending=Ending.EXITED, exit_code=0)
    rig.controller.turn([], [end])
    assert [launch.script.text for launch in rig.started] == ["echo {index}"] * 2
    assert rig.started[0].script.path != rig.started[1].script.path


def test_a_pod_gets_its_script_as_a_file_and_refuses_what_needs_a_keeper():
    context = Context(Settings(), "/configs", has_cluster=True)
    spec = draft_submission(Submission(script="ls", image="alpine"), context).spec
    assert (spec.command, spec.script_bytes) == (("{script}",), 2)
    for name, value in {"output": "o", "error": "e", "warn_signal": "USR1"}.items():
        with pytest.raises(DibsError, match=f"{name} is not for jobs in a Pod"):
            draft_submission(Submission(script="ls", image="alpine", **{name: value}), context)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"output": "{index}.out"}, "is for an array"),
        ({"output": "${HOME}/x"}, "no placeholder 'HOME'"),
        ({"output": "a{"}, "write it twice"),
        ({"error": "logs/"}, "is a folder"),
        ({"error": "e", "interactive": True, "terminal": [24, 80]}, "a terminal"),
        ({"script": "#" * (MAX_SCRIPT_BYTES + 1)}, "may hold 512 KiB"),
        ({"script": bytes_to_wire(b"\x80" * 100_000)}, "more binary data"),
        ({"script": bytes_to_wire("ls".encode("utf-16"))}, "UTF-16"),
        ({"script": "ls", "sweep": {"script": [1]}}, "is taken by --script"),
        ({"annotations": {"a": "x" * 8192}}, "8,192 bytes in all"),
        ({"annotations": {str(n): "x" for n in range(65)}}, "64 annotations"),
        ({"one_at_a_time": True}, "it has none"),
        ({"node": ["a"], "exclude_node": ["a,b"]}, "rules out every node"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_could_not_work_is_refused_with_its_cause(options, cause):
    with pytest.raises(DibsError, match=cause):
        draft_submission(Submission(command=["{script}"], **options), Context(Settings(), "/"))
