"""A script's directives are read as `sbatch` reads them, however its file was saved."""

import json
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dibs.model.errors import Invalid
from dibs.model.file_patterns import fill_pattern
from dibs.model.text import wire_to_bytes
from dibs.slurm import values
from dibs.slurm.batch.explain import explain
from dibs.slurm.batch.file_names import output_fields, reading_input
from dibs.slurm.batch.job import _ranges, remarks_on, request_of
from dibs.slurm.batch.script import read_script
from dibs.slurm.batch.script_text import text_of, to_wire
from tests.support.outside import SHARED, cases
from tests.unit.slurm.test_request import request


def script(*lines):
    return read_script("\n".join(["#!/bin/bash", *lines, ""]))


@pytest.mark.parametrize(
    "case", cases(lambda: json.loads((SHARED / "slurm/expected.json").read_text()).items()), ids=str
)
def test_a_published_script_asks_for_what_it_does_of_slurm(case):
    name, expected = case
    report = explain(str(SHARED / "slurm" / name))
    assert {field: report[field] for field in expected} == expected
    assert report["refused"] == []


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ('#SBATCH -J "a b"', "a b"),
        ("""#SBATCH -J 'a "b'c""", 'a "bc'),
        ('#SBATCH -J "x # y" # it\'s a remark', "x # y"),
        ("#SBATCH -J a#b", "a"),
        (r"#SBATCH -J a\#b", "a#b"),
        (r'#SBATCH -J "a\"b"', 'a"b'),
        (r"#SBATCH -J 'a\b'", "ab"),
        (r"#SBATCH -J a\\b", r"a\b"),
        ("#SBATCH -J $USER", "$USER"),
        ("#SBATCH-J a", "a"),
        ("#SBATCH\t-J\N{NO-BREAK SPACE}a", "a"),
        ("#SLURM -J a", "a"),
        ("#SBATCH -J\n#SBATCH a", "a"),
        ("#SBATCH -J b\n \n  # remark\n#SBATCH\n#SBATCH -J a", "a"),
        ("# SBATCH -J a", None),
        ("##SBATCH -J a", None),
        ("#sbatch -J a", None),
        ("#SLURM settings", None),
    ],
)
def test_a_directive_is_split_into_words_as_slurm_does(line, name):
    read = script(line)
    assert (dict(read.directives).get("job-name"), read.remarks) == (name, [])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        (" \n", "only whitespace"),
        ("\n#!/bin/sh\n", "first line must start with #!"),
        ("#!/bin/sh\n\0", "NUL"),
        ("#!/bin/sh\n#SBATCH -J it's", "line 2: Unmatched '"),
        ("#!/bin/sh\n\n#SBATCH -J = a\n#SBATCH -t 5", r"script: a \(line 3\); put no blank"),
        ("#!/bin/sh\n#SBATCH -J a\\ b", r"script: b \(line 2\)"),
        ("#!/bin/sh\n#SBATCH \N{EN DASH}time=5", "typographic"),
        ("#!/bin/sh\n#SBATCH -n1\n#SBATCH hetjob\n#SBATCH -n2", "line 3: dibs has no hetero"),
        ("#!/bin/sh\n#SBATCH --gpu-count=1", "unrecognized option '--gpu-count=1', in an #SBATCH"),
    ],
)  # fmt: skip
def test_a_bad_script_is_refused_with_the_cause(text, cause):
    with pytest.raises(Invalid, match=cause):
        read_script(text)


def test_a_line_that_slurm_passes_over_earns_a_warning_unless_it_is_for_another_job():
    read = script(
        " #SBATCH -c 2",
        "set -e",
        "sbatch <<-'END'",
        "#SBATCH -c 3",
        "\tEND",
        "#SBATCH -c 4",
    )
    assert (read.directives, list(read.unread)) == ([], [2, 7])
    assert "on line 2, since it does not begin the line" in read.remarks[0]
    assert (
        "on line 7, since it comes after the first command, 'set -e' on line 3" in read.remarks[1]
    )


def test_another_schedulers_directives_are_never_dropped_in_silence():
    only, both = script("#PBS -l ngpus=1"), script("#BSUB -n 4", "#SBATCH -n 4")
    with pytest.raises(Invalid, match="reads no #PBS lines"):
        remarks_on(only, request(""))
    assert remarks_on(only, request("--ignore-pbs")) == []
    assert "#BSUB lines have no effect" in remarks_on(both, request(""))[0]


def test_a_module_earns_a_remark_only_where_there_are_none(monkeypatch):
    read = script("# module load a", "  module load cuda")
    monkeypatch.setattr("os.environ", {})
    assert "line 3 loads a module" in remarks_on(read, request(""))[0]
    monkeypatch.setattr("os.environ", {"MODULEPATH": "/opt"})
    assert remarks_on(read, request("")) == []


def test_the_command_line_beats_a_variable_which_beats_the_script(monkeypatch):
    monkeypatch.setenv("SBATCH_JOB_NAME", "variable")
    monkeypatch.setenv("SBATCH_PARTITION", "variable")
    made = request_of(script("#SBATCH -J script -p script -t 1"), [("job-name", "typed")])
    assert (made.name, made.partition, made.time_limit) == ("typed", "variable", 60)


CLEAN = "#!/bin/sh\n#SBATCH -J été\nprintf 'a\rb'\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r\r\n"])
def test_a_script_is_the_same_however_it_was_saved(encoding, line_end):
    assert text_of(CLEAN.replace("\n", line_end).encode(encoding)) == CLEAN


def test_bytes_that_are_not_utf8_reach_the_job_as_they_are():
    raw = CLEAN.encode("latin-1")
    assert wire_to_bytes(to_wire(read_script(text_of(raw)).text)) == raw


@pytest.mark.parametrize(
    ("line", "path"),
    [
        ("", "slurm-7.out"),
        ("-a 3", "slurm-6_3.out"),
        ("-o %A_%a_%J_%s_%2t_%n_%N", "7_4294967294_7_batch_00_0_vm"),
        ("-a 3 -o %4A_%3a_%12j", "0006_003_0000000007"),
        ("-o %4x_%%j_%z_{id}%", "job_%j_%z_{id}%"),
        (r"-o 'a\%j_%j'", "a%j_%j"),
        ("-J runs/a -o %x.out", "runs/a.out"),
        ("-o none -e err", "/dev/null"),
    ],
)
def test_a_pattern_names_the_file_that_it_does_in_slurm(line, path):
    made = request(line)
    known = {"number": "7", "group_number": "6", "index": "3", "node": "vm", "name": "job"}
    assert fill_pattern(output_fields(made, bool(made.array))["output"], known) == path


def test_the_input_is_a_file_whose_name_no_shell_interprets(tmp_path):
    (tmp_path / "$(a) 'b'_003").write_text("read")
    words = reading_input(request("""-i "$(a) 'b'_%3a" """), in_array=True)
    env = {"SLURM_ARRAY_TASK_ID": "3"}
    assert subprocess.check_output([*words, "cat"], cwd=tmp_path, env=env) == b"read"


@given(st.sets(st.integers(0, 40), min_size=1))
def test_an_array_is_sent_as_ranges_of_just_its_indices(indices):
    array = values.JobArray(tuple(sorted(indices)), None)
    assert values.job_array(",".join(_ranges(array))) == array
