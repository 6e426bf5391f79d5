"""Options are read as Slurm 22.05 reads them. Its answers are from `scontrol show job`."""

import shlex
import time
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dibs.model.errors import DibsError, Invalid
from dibs.slurm.options import flags_of, from_variables, options_of
from dibs.slurm.parser import BadOption, BadValue, flag, parse
from dibs.slurm.request import describe_ignored, describe_refused, read_request
from dibs.slurm.size import size_of
from dibs.slurm.times import read_moment


def request(*lines):
    given = (parse(shlex.split(line), flags_of("sbatch"))[0] for line in lines)
    return read_request("sbatch", *given)


@pytest.mark.parametrize(
    ("line", "options", "others"),
    [
        ("-J a job.sh -t 5", [("job-name", "a")], ["job.sh", "-t", "5"]),
        ("-HQJa", [("hold", ""), ("quiet", ""), ("job-name", "a")], []),
        ("-J=a", [("job-name", "=a")], []),
        ("-J -t", [("job-name", "-t")], []),
        ("--job a --part=p", [("job-name", "a"), ("partition", "p")], []),
        ("--tasks=2 --cluster c", [("ntasks-per-node", "2"), ("clusters", "c")], []),
        ("--res=r --time 5", [("reservation", "r"), ("time", "5")], []),
        ("--nice 5", [("nice", "")], ["5"]),
        ("--nice=5 -koff", [("nice", "5"), ("no-kill", "off")], []),
        ("-H -- -J", [("hold", "")], ["-J"]),
        ("- -H", [], ["-", "-H"]),
    ],
)
def test_a_command_line_is_split_as_getopt_does(line, options, others):
    assert parse(line.split(), flags_of("sbatch")) == (options, others)


def test_options_may_follow_other_words_where_a_command_allows_that():
    flags = [flag("-s --signal=")]
    assert parse(["1", "-s", "9", "2"], flags, anywhere=True) == ([("signal", "9")], ["1", "2"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--foo", "unrecognized option '--foo'"),
        ("--pty", "unrecognized option '--pty'"),
        ("--container-im=x", "unrecognized option"),
        ("-Y", "invalid option -- 'Y'"),
        ("-t", "option requires an argument -- 't'"),
        ("--time", "option '--time' requires an argument"),
        ("--hold=1", "option '--hold' doesn't allow an argument"),
        ("--mem-p=1", "is ambiguous; possibilities: '--mem-per-cpu' '--mem-per-gpu'"),
    ],
)
def test_a_bad_option_is_named_in_slurms_words(line, message):
    with pytest.raises(BadOption, match=message):
        request(line)


@pytest.mark.parametrize("command", ["sbatch", "srun", "salloc"])
def test_no_two_options_share_a_letter_and_each_that_is_not_honoured_says_why(command):
    letters = "".join(each.short for each in flags_of(command))
    assert len(letters) == len(set(letters)) > 20
    rows = options_of(command).values()
    assert [row for row in rows if (row.treatment == "honoured") == bool(row.why)] == []


@pytest.mark.parametrize(
    ("line", "field", "value"),
    [
        ("-t 15", "time_limit", 900),
        ("-t 1:30", "time_limit", 120),
        ("-t 23:59:59", "time_limit", 86400),
        ("-t 100:100:100", "time_limit", 366120),
        ("-t 1-2", "time_limit", 93600),
        ("-t 1-2:3", "time_limit", 93780),
        ("-t 1-", "time_limit", 86400),
        ("-t UNLIMITED", "time_limit", 0),
        ("-t -1", "time_limit", 0),
        ("--mem 2000", "mem", 2000),
        ("--mem 100KB", "mem", 1),
        ("--mem 2Gb", "mem", 2048),
        ("--mem 1T", "mem", 2**20),
        ("--mem 0G", "mem", 0),
        ("-a 1-10:3%2", "array", ((1, 4, 7, 10), 2)),
        ("-a [1-3]%0", "array", ((1, 2, 3), None)),
        ("-a 5,1-2%2,01,", "array", ((1, 2, 5), 2)),
        ("--array=", "array", None),
        ("--signal 10", "signal", ("SIGUSR1", 60, False)),
        ("--signal RB:sigterm@0", "signal", ("SIGTERM", 0, True)),
        ("--gres gpu", "gpus_per_node", (1, None)),
        ("--gres gres:gpu:2080ti", "gpus_per_node", (1, "2080ti")),
        ("--gres tmp:9G,gpu:a100_3g.20gb:2", "gpus_per_node", (2, "a100_3g.20gb")),
        ("--gres gpu:1,gpumem:30GB", "other_gres", {"gpumem": (30 * 2**30, None)}),
        ("--gpus-per-socket 2 --sockets-per-node 2", "gpus_per_node", (4, None)),
        ("--tres-per-task cpu=3,gres/gpu=a100:1", "gpus_per_task", (1, "a100")),
        ("--tres-per-task cpu=3", "cpus_per_task", 3),
        ("-d 7,afterok:8_*:9_1", "dependency",
         (("afterany", "7"), ("afterok", "8"), ("afterok", "9_1"))),
        ("--open-mode a", "append", True),
    ],
)  # fmt: skip
def test_a_value_means_what_it_does_to_slurm(line, field, value):
    assert getattr(request(line), field) == value


@pytest.mark.parametrize(
    "line",
    [
        *("-t 1h", "-t 5.5", "-t 1:2:3:4", "--mem 1.5G", "--mem=", "-c 0", "-n x", "-N 2-1"),
        *("-a 3-1", "-a 1-5:0", "-a {1..3}", "-a 0-999999", "--signal FOO", "--signal USR1@5m"),
        *("--gres gpu:", "-G 0.5", "-G a100:1,v100:1", "-d afterok:", "-d afterok:$JOB"),
        *("--open-mode x", "-b soon", "-b 2027-13-01", "-b 25:00", "--exclusive=x"),
    ],
)
def test_a_bad_value_is_refused_with_its_option_and_the_forms_that_it_takes(line):
    with pytest.raises(BadValue, match=r"Invalid --[a-z-]+ specification '.*': \w"):
        request(line)


@given(
    st.sampled_from(sorted(options_of("sbatch"))),
    st.text("0123456789-:,%@?_=.agGBpu ²", max_size=9),
)
def test_no_value_raises_anything_but_an_error_for_its_author(name, value):
    try:
        size = size_of(read_request("sbatch", [(name, value)]))
    except DibsError:
        return
    assert sum(size.tasks_on_nodes) == size.tasks >= size.nodes >= 1


@pytest.mark.parametrize(
    ("line", "size"),
    [
        ("", (1, 1, 1, 0, None, None)),
        ("-N2 -n3 -c2 --mem-per-cpu 1G", (2, 3, 4, 0, None, 4096)),
        ("-N2 -n1", (1, 1, 1, 0, None, None)),
        ("-n4 --ntasks-per-node 2", (2, 4, 2, 0, None, None)),
        ("-N1-4 -n4 --ntasks-per-node 2", (2, 4, 2, 0, None, None)),
        ("-N1 -n8 --ntasks-per-node 4", (1, 8, 8, 0, None, None)),
        ("-O -n8 -c4", (1, 8, 4, 0, None, None)),
        ("-G 8 --gpus-per-node a100:4 --mem-per-gpu 1G", (2, 2, 1, 4, "a100", 4096)),
        ("-G 2 --gpus-per-task 1 -c3", (1, 2, 6, 2, None, None)),
        ("-G 2 --ntasks-per-gpu 2", (1, 4, 4, 2, None, None)),
        ("-n4 --ntasks-per-gpu 2", (1, 4, 4, 2, None, None)),
        ("-N2 -G3 --cpus-per-gpu 3", (2, 2, 6, 2, None, None)),
        ("--gres gpu:a100:0 --mincpus 4", (1, 1, 4, 0, None, None)),
    ],
)
def test_each_node_gets_what_the_tasks_on_the_fullest_need(line, size):
    assert size_of(request(line)) == size


def test_a_later_source_displaces_a_rival_option_and_one_source_may_not_have_both():
    merged = request(
        "--mem 4G -c2 --no-requeue -J a", "--mem-per-cpu 1G --cpus-per-gpu 3 --requeue"
    )
    assert set(merged.stated) == {"job-name", "mem-per-cpu", "cpus-per-gpu", "requeue"}
    assert set(request("--requeue --no-requeue").stated) == {"no-requeue"}
    with pytest.raises(Invalid, match="mutually exclusive"):
        request("--mem 1G --mem-per-gpu 1G")


def test_variables_stand_for_options():
    env = {"SBATCH_TIMELIMIT": "5", "SBATCH_JOB_NAME": "a", "SALLOC_QOS": "q"}
    env |= {"SBATCH_WAIT": "", "SBATCH_REQUEUE": "0", "SBATCH_NO_REQUEUE": "no"}
    assert dict(from_variables("sbatch", env)) == {"time": "5", "job-name": "a", "wait": ""}


def test_a_harmless_option_is_named_once_and_one_that_would_change_the_job_is_refused():
    harmless = request("--mail-type a --mail-type b --mail-user c --exclusive=user -t 5")
    assert describe_ignored(harmless.treated_as("harmless")) == [
        "--mail-type, --mail-user have no effect: `dibs notify` sends messages",
        "--exclusive=user has no effect: only a plain --exclusive takes whole nodes",
    ]
    assert describe_refused(harmless) == []
    for line in ("--uid 5", "--image x", "-d after:1", "-d aftercorr:1", "-d 1?2", "-m arbitrary"):
        (refusal,) = describe_refused(request(line))
        assert "is not supported" in refusal


@pytest.mark.parametrize(
    ("text", "moment"),
    [
        ("now+1hour", "2026-12-31 23:38"),
        ("now+120", "2026-12-31 22:40"),
        ("now+1weeks", "2027-01-07 22:38"),
        ("23:00", "2026-12-31 23:00"),
        ("4:30 PM", "2027-01-01 16:30"),
        ("12:05am", "2027-01-01 00:05"),
        ("teatime", "2027-01-01 16:00"),
        ("today", "2026-12-31 00:00"),
        ("tomorrowT23:00", "2027-01-01 23:00"),
        ("013127", "2027-01-31 00:00"),
        ("01/31-08:30", "2027-01-31 08:30"),
        ("2027-01-31T08:30", "2027-01-31 08:30"),
    ],
)
def test_a_start_time_is_the_next_such_moment(monkeypatch, text, moment):
    monkeypatch.setattr(time, "time", datetime.fromisoformat("2026-12-31 22:38").timestamp)
    assert read_moment(text) == datetime.fromisoformat(moment).astimezone()
