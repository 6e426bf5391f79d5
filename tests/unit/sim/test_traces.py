"""However a trace was saved, it holds the same jobs, or the error says what is wrong."""

from datetime import UTC, datetime

import pytest

from dibs.model.errors import Invalid
from dibs.sim.replay.trace import read_trace
from tests.unit.sim.conftest import CLUSTER, HEADER

TIMES = datetime(2026, 3, 2, 0, 5, tzinfo=UTC), datetime(2026, 3, 13, 14, 30, tzinfo=UTC)
JOBS = [(TIMES[0].timestamp(), 1234.5, 1, "a"), (TIMES[1].timestamp(), 60, 2, "01")]
ROWS = "2026-03-02 00:05:00,1234.5,1,a\n2026-03-13 14:30:00,60,2,01\n"
SACCT = """JobID|JobName|Cluster|Account|Submit|Start|Elapsed|Timelimit|AllocTRES|State
7|"odd|c|a|2026-03-02T00:05:00|2026-03-02T01:00:00|1-00:00:01|2-00:00:00|cpu=8,gres/gpu:a100=4,gres/gpu=4,gres/gpumem=9G|COMPLETED
7.batch|batch|c|a|2026-03-02T01:00:00|2026-03-02T01:00:00|1-00:00:01||cpu=8,gres/gpu=4|COMPLETED
8_1|x|c|b|2026-03-02T00:06:00|2026-03-02T01:00:00|10:30|UNLIMITED|gres/gpu:v100=1,gres/gpu:t4=1|FAILED
9|x|c|b|2026-03-02T00:06:00|None|00:00:00|01:00:00||CANCELLED by 0
10|x|c|b|2026-03-02T00:06:00|2026-03-02T01:00:00|00:00:09|01:00:00|cpu=1|RUNNING
11|x|c|b|2026-03-02T00:06:00|2026-03-02T01:00:00|00:00:09|Partition_Limit|cpu=1|TIMEOUT
"""


def jobs(text, time_format=None, **columns):
    found = read_trace(text, "t.csv", columns, time_format).jobs
    return [(job.submitted, job.duration, job.request.gpus, job.queue) for job in found]


@pytest.mark.parametrize(
    "text",
    [
        HEADER + ROWS,
        "timestamp,duration,num_gpu,vc\n" + ROWS,
        "Submission Time, Duration (s) ,NUM_GPUS,Team\r\n" + ROWS.replace("\n", "\r\n"),
        "GPU jobs, by queue\n,,,\n\n" + HEADER + ROWS.replace("\n", ",,\n,,,\n"),
        "sep=;\n" + (HEADER + ROWS).replace(",", ";").replace("1234.5", "1.234,5"),
        (HEADER + ROWS).replace(",", "\t").replace("1234.5", "1234,5"),
        HEADER + ROWS.replace("1234.5", '"1,234.50"').replace(",60,2,", ",1m,2.0,"),
        HEADER + ROWS.replace("\n", "\n" + HEADER),
        "submit,duration_min,gpus,queue\n" + ROWS.replace("1234.5", "20.575").replace("60", "1"),
    ],
)
def test_a_table_is_read_however_it_was_saved(text):
    assert jobs(text) == JOBS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_is_no_part_of_the_header(cli, encoding):
    assert cli.replay((HEADER + ROWS).encode(encoding))["completed"] == 2


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%dT%H:%M:%SZ", "%Y/%m/%d %H:%M", "%d.%m.%Y %H:%M:%S", "%-m/%-d/%y %-I:%M %p"),
        *("%d-%b-%Y %H:%M", "%A, %B %-d, %Y %I:%M:%S %p", "%a %b %d %H:%M:%S UTC %Y"),
    ],
)
def test_dates_are_read_in_any_spelling_that_the_column_settles(form):
    assert jobs(HEADER + f'"{TIMES[0]:{form}}",1234.5,1,a\n"{TIMES[1]:{form}}",60,2,01') == JOBS


@pytest.mark.parametrize(
    ("cell", "time_format"),
    [
        ("2026-03-02T01:05:00+01:00", None),
        ("1 Mar 2026 19:05 -0500", None),
        ("1772409900", None),
        ("02/03/2026 00:05", "%d/%m/%Y %H:%M"),
        ("1772409900000", "milliseconds"),
        ("46083.00347222222", "spreadsheet"),
    ],
)
def test_zones_and_stated_formats_give_the_same_moment(cell, time_format):
    assert jobs(f"{HEADER}{cell},1234.5,1,a", time_format) == JOBS[:1]


def test_columns_can_be_named_and_a_duration_can_come_from_its_ends():
    text = "when,start,end,cards,queue,lab\n5,10,70,2,x,\n"
    assert jobs(text, submit="When", gpus="cards", queue="lab") == [(5, 60, 2, "default")]


@pytest.mark.parametrize("cell", ["1 days 02:00:00.500000", '"1 day, 2:00:00.5"', "26:00:00.5"])
def test_a_duration_of_over_a_day_is_read_as_programs_write_it(cell):
    assert jobs(f"{HEADER}0,{cell},1,a") == [(0, 93600.5, 1, "a")]


def test_a_workbook_is_told_from_text(cli):
    assert "t.csv is a workbook" in cli.replay(b"PK\x03\x04\x14\x00\xff", code=1)


def test_accounts_that_record_no_gpus_get_a_notice():
    (note,) = read_trace("Account|Submit|Elapsed|AllocTRES\na|0|10:00|cpu=4\n", "t", {}).notes
    assert "AccountingStorageTRES" in note


def test_sacct_gives_its_ended_jobs_without_their_steps():
    found, notes = read_trace(SACCT, "t", {})
    assert [(j.id, j.queue, j.duration, j.request.gpus, j.time_limit) for j in found] == [
        ("7", "a", 86401, 4, 172800),
        ("8_1", "b", 630, 2, None),
        ("11", "b", 9, 0, None),
    ]
    assert notes == ["left out 2 jobs that never ran, or had not ended"]


def test_a_job_that_only_asked_for_gpus_did_not_run():
    rows = (
        "JobIDRaw|Partition|Submit|ElapsedRaw|ReqTRES|\n1|p|5|4|gres/gpu=2|\n2|p|5|0|gres/gpu=1|\n"
    )
    assert jobs(rows) == [(5, 4, 2, "p")]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "t.csv is empty"),
        (HEADER, "holds no jobs"),
        (
            "submit,duration,cards,queue\n1,1,1,a",
            "line 1: no column gives the GPU count.*gpus=NAME",
        ),
        ("JobID|JobName|Partition|Account|AllocCPUS|State|ExitCode\n", "sacct --parsable2"),
        ("   JobID   Account   Submit   Elapsed   AllocTRES\n", "cuts .* sacct --parsable2"),
        (SACCT.replace('"odd', "a|b"), "line 2: it has 11 cells.* JobName"),
        (SACCT.replace("\n", "|\n").replace('"odd', "a|b"), "line 2: it has 12 cells.* JobName"),
        ("submit,duration,gpus,GPUs,queue\n", "two columns are called"),
        (HEADER + "1,1,1,a\n\n2,1,1.5,a", "line 4: column 'gpus': '1.5' is neither a whole number"),
        (HEADER + "1,-1,1,a", "line 2: column 'duration'"),
        (HEADER + "1,nan,1,a", "line 2: column 'duration'"),
        (HEADER + "1,,1,a", "line 2: column 'duration': it is empty"),
        (HEADER + "1,1,1", "line 2: it has 3 cells"),
        (HEADER + "1,1,5,1,a", "line 2: it has 5 cells"),
        (HEADER + '1,1,1,"a\n2,1,1,a\n', "line 2: .*quotation mark"),
        (HEADER + ROWS + "soon,1,1,a", "line 4: .*'soon' is not a time"),
        (HEADER + "1,1,1,a\nsoon,1,1,a", "line 3: .*'soon'"),
        (HEADER + "02/03/2026 00:05,1,1,a", "line 2: .*the day or the month first"),
        (HEADER + "13/03/2026,1,1,a\n03/13/2026,1,1,a", "the day or the month first"),
        (HEADER + "46083.25,1,1,a", "--time-format spreadsheet"),
        (HEADER + "1772409900000,1,1,a", "--time-format milliseconds"),
        (HEADER.replace(",", ";") + "1;1.234;1;a", "line 2: .*could be 1.234 or 1234"),
        ("submit,start,end,gpus,queue\n1,5,4,1,a", "line 2: it ends at '4', before"),
    ],
)
def test_what_cannot_be_read_is_named_with_its_line(text, said):
    with pytest.raises(Invalid, match=said):
        jobs(text)


HELIOS = """job_id,user,vc,gpu_num,state,submit_time,start_time,end_time,duration,queue
1,u,vcA,1,COMPLETED,2020-04-01 00:00:00,2020-04-01 00:00:00,2020-04-01 00:01:00,60,0
2,u,vcB,1,FAILED,2020-04-01 00:00:00,2020-04-01 00:00:32,2020-04-01 00:01:32,60,32
3,u,vcA,1,COMPLETED,2020-04-01 00:00:00,2020-04-01 00:30:00,2020-04-01 00:31:00,60,1800
"""


def queues(text, **columns):
    return [job[3] for job in jobs(text, **columns)]


def test_a_column_of_waits_that_is_called_queue_names_no_teams(cli):
    assert list(cli.replay(HELIOS)["queues"]) == ["vcA", "vcB"]
    assert "'queue' is how long each job waited, so queues come from 'vc'" in cli.err
    assert queues(HELIOS.replace(",vc,", ",type,")) == ["default"] * 3
    assert queues(HELIOS, queue="queue") == ["0", "32", "1800"]


@pytest.mark.parametrize(
    ("other", "waits", "remedy"),
    [("vc", "1 2", "vc"), ("vc", "0:00:00 0:30:00", "vc"), ("x", "0 1800", "none")],
)
def test_numbers_that_could_be_waits_or_teams_are_not_guessed_at(other, waits, remedy):
    text = f"submit,duration,gpus,{other},queue\n" + "".join(
        f"0,1,1,a,{w}\n" for w in waits.split()
    )
    with pytest.raises(Invalid, match=f"line 3: .*queue=queue for names, .* queue={remedy}$"):
        jobs(text)
    assert set(queues(text, queue=remedy)) == {"a" if remedy == "vc" else "default"}


def test_numbered_teams_are_still_teams(cli):
    assert "taken for names" in read_trace(HEADER + "0,1,1,0\n0,1,1,32", "t", {}).notes[0]
    assert queues(HEADER + "0,1,1,1001\n0,1,1,1002") == ["1001", "1002"]
    assert queues("submit,duration,gpus,vc,queue\n0,1,1,a,01\n0,1,1,a,99") == ["01", "99"]
    cluster = CLUSTER.replace("name: a", "name: 1").replace("name: b", "name: 900")
    trace = "submit,duration,gpus,vc,queue\n0,1,1,a,1\n0,1,1,a,900"
    assert list(cli.replay(trace, cluster=cluster)["queues"]) == ["1", "900"]


def test_only_the_name_of_a_time_may_end_in_a_unit():
    assert jobs("submit,duration,gpus,queue_s,team\n0,1,2,30,a") == [(0, 1, 2, "a")]
    with pytest.raises(Invalid, match="no column gives the GPU count"):
        jobs("submit,duration,gpu_hours,queue\n0,1,2,a")


def test_a_trace_without_teams_runs_in_one_queue(cli):
    result = cli.replay("job_id,num_gpu,submit_time,model_name,duration\n0,1,0,vgg,9\n1,2,5,vgg,9")
    assert (list(result["queues"]), result["completed"]) == (["default"], 2)
    assert "'model_name', 'duration', and --column queue=NAME" in cli.err


@pytest.mark.parametrize(
    "names", ["JobID JobName Partition Account AllocCPUS State", "User Submit Elapsed AllocTRES"]
)
@pytest.mark.parametrize("above", ["", "$ sacct --allusers\n"])
def test_a_padded_table_of_sacct_gets_the_advice_that_works(names, above):
    rows = names.split(), ["-" * 10] * len(names.split()), ["cpu=8,gre+"] * len(names.split())
    with pytest.raises(Invalid, match="sacct --parsable2") as refusal:
        jobs(above + "".join(" ".join(cell.rjust(10) for cell in row) + " \n" for row in rows))
    assert "--column" not in str(refusal.value)


@pytest.mark.parametrize("in_cluster", ["b", "\u00e9quipe", "e\u0301quipe"])
def test_one_teams_name_is_one_queue_however_it_is_spelt(cli, in_cluster):
    rows = "0,1,1,\u00e9quipe\n0,1,1,e\u0301quipe\n0,1,1,\u00c9quipe\n"
    result = cli.replay(HEADER + rows, cluster=CLUSTER.replace("name: b", f"name: {in_cluster}"))
    assert [figures["jobs"] for figures in result["queues"].values()] == [3]
    assert ("lacks the queue" in cli.err) == (in_cluster == "b")


@pytest.mark.parametrize(
    "row", ["Total,1294.5,3,", "TOTAL:,1294.5", ",1294.5,3,Grand Total", "-,60,2,01 Subtotal"]
)
def test_a_row_of_totals_is_skipped_with_a_notice(row):
    found, notes = read_trace(HEADER + ROWS + row, "t", {})
    assert (len(found), notes) == (2, ["skipped 1 row of totals, on line 4"])


@pytest.mark.parametrize(
    ("header", "rows", "skipped"),
    [
        (HEADER, "0,10,1,a\n5,10,2,b\n5,20,3,Total", "4"),
        (HEADER, "0,10,1,a\n5,10,2,b\n5,20,3,Sum\n2.5,10,1.5,Average:", "4, 5"),
        (
            "team,submit,duration,gpus\n",
            "a,0,10,1\na Total,0,10,1\nb,5,10,2\nb Total,5,10,2\nTotals,5,20,3",
            "3, 5, 6",
        ),
    ],
)
def test_totals_of_times_in_seconds_are_known_by_their_sums(header, rows, skipped):
    found, (note,) = read_trace(header + rows, "t", {})
    assert [(job.queue, job.submitted) for job in found] == [("a", 0), ("b", 5)]
    assert note.endswith(f"of totals, on line {skipped}")


def test_a_job_without_a_time_is_no_row_of_totals_for_a_word_in_its_name():
    with pytest.raises(Invalid, match="line 3"):
        jobs(f"job,{HEADER}j,0,1,1,a\nmean-teacher,,1,1,a")


def test_a_job_or_a_team_may_be_called_total():
    text = f"job,{HEADER}total,5,1,1,a\nj,6,1,1,Total\nTotal,11,2,2,\n"
    assert jobs(text) == [(5, 1, 1, "a"), (6, 1, 1, "Total")]
    assert queues("team,submit,duration,gpus\nTotal,5,1,1\na,6,1,1\nTotal,11,2,2") == ["Total", "a"]


def test_no_name_in_the_attempts_is_a_formula(cli):
    trace = f"job,{HEADER}@SUM(A1),-5,1,1,=1+2\nx;-1,0,1,1,\uff1d1\n"
    cli.write("+q.yaml", "kind: Queue\nmetadata: {name: a}")
    cluster = CLUSTER.replace("name: n", "name: +n")
    cli.replay(trace, "--queues=+q.yaml", "--queues=+q.yaml", cluster=cluster)
    assert cli.story()[:2] == [
        "'@SUM(A1),'=1+2,'+n-0,1,-5,-4,completed,'+q.yaml",
        "x;'-1,'\uff1d1,'+n-0,1,0,1,completed,'+q.yaml",
    ]
