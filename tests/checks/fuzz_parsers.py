"""atheris on the parsers. Each must give a sound value, or refuse with an error of dibs's own.

It needs the extra `fuzz`. Other arguments go to libFuzzer:

    .venv/bin/python -m tests.checks.fuzz_parsers [PARSER ...] [-max_total_time=30]
"""

import csv
import io
import json
import math
import os
import shlex
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout, suppress
from getpass import getuser
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["dibs"]):
    from dibs.cli.jobs.interactive.keys import DetachKeys
    from dibs.cli.screen import log_without_queries
    from dibs.control.people.roster import read_roster
    from dibs.manifests.queues import as_yaml, manifest_of, read_manifests
    from dibs.model import (
        file_patterns,
        frames,
        job_results,
        placeholders,
        start_times,
        streams,
        sweep_table,
        terminal_lines,
        units,
    )
    from dibs.model.errors import DibsError
    from dibs.model.failure_causes import cause_id
    from dibs.model.job_numbers import read_number
    from dibs.node.error_lines.choice import error_line_in
    from dibs.node.keeper.access import wire
    from dibs.sim.replay.trace import read_trace
    from dibs.sim.replay.workload import read_site
    from dibs.sim.scenario import read_scenario
    from dibs.slurm import fitting, hostlist
    from dibs.slurm.batch.file_names import output_fields, reading_input
    from dibs.slurm.batch.job import remarks_on, request_of
    from dibs.slurm.batch.script import read_script
    from dibs.slurm.batch.script_text import text_of
    from dibs.slurm.file_symbols import fill_letters
    from dibs.slurm.inside import step_options
    from dibs.slurm.inside.layout import Layout, Room
    from dibs.slurm.options import flags_of
    from dibs.slurm.parser import parse
    from dibs.slurm.queries import columns, fetching, job_fields, sacct, sinfo
    from dibs.slurm.queries.arguments import Arguments
    from dibs.slurm.request import read_request
    from dibs.slurm.runner_plan import runner_fields
    from dibs.slurm.size import size_of
    from dibs.snapshots.content import ContentStore
    from dibs.snapshots.manifest import digest_of, read_manifest
    from dibs.snapshots.pipe import Pipe, packed
    from dibs.snapshots.results import read_written
    from dibs.snapshots.transfer import receive_snapshot, send_snapshot
    from dibs.terminal_modes import TerminalModes

EXAMPLES = Path(__file__).parents[2] / "examples"
NOW = 1_806_190_000.0  # some hours before Europe's clocks go forward
ZONES = ("UTC", "Europe/Paris", "Australia/Lord_Howe", "America/St_Johns", "-11:30")


def quantities(text):
    amount = units.parse_quantity(text)
    assert amount >= 0
    assert units.parse_quantity(units.format_quantity(amount)) == amount
    units.format_size(units.parse_size(text))


def durations(text):
    seconds = units.parse_duration(text)
    shown = units.parse_duration(units.format_duration(seconds))
    assert math.isclose(shown, seconds, rel_tol=0.05, abs_tol=0.5)


def manifests(text):
    for queue in read_manifests(text, "file").queues.values():
        try:
            again = read_manifests(as_yaml(manifest_of(queue)), "file").queues[queue.name]
        except DibsError as error:
            raise AssertionError("what dibs wrote, it cannot read") from error
        assert manifest_of(again) == manifest_of(queue), (again, queue)


def scenarios(text):
    read_scenario(text, "file")


def clusters(text):
    read_site(text, "file")


def traces(text):
    for job in read_trace(text, "file", {}).jobs:
        assert math.isfinite(job.submitted + job.duration + (job.time_limit or 0)), job
        assert min(job.duration, job.request.gpus, job.time_limit or 0) >= 0, job


def moments(text):
    text, stated, zone = text.partition("@")
    for each in [zone] if stated else ZONES:
        moment = start_times.read_moment(text, each, NOW)
        assert abs(moment.at - NOW) < 11 * 366 * 86400, str(moment)
        assert str(moment)


def windows(text):
    for zone in ZONES:
        window = start_times.read_window(text, zone)
        assert start_times.read_window(str(window), zone) == window
        change = window.next_change(NOW)
        assert change > NOW
        assert window.is_open(change) != window.is_open(change - 1) == window.is_open(NOW)


def templates(text):
    """Whatever a value holds, it arrives as it is, in each kind of quotes."""
    template, _, value = text.partition("|")
    values = {"lr": value}
    placeholders.fill_shell(template, values)
    assert (
        "lr" in placeholders.names_in([template])
        or "{{lr}}" in template
        or (placeholders.fill(template, values) == template)
    )
    assert json.loads(placeholders.fill_json('["{lr}"]', values)) == [value]
    for line in ("run {lr}", "run '{lr}'", "run \"\"{lr}''"):
        assert shlex.split(placeholders.fill_shell(line, values)) == ["run", value]


def results(raw):
    """What is kept is strict JSON, and each of its keys is a column that sorts and is written."""
    result, problem = job_results.parse_result(raw)
    if result is None:
        assert problem.encode()
        return
    strict = json.dumps(result, allow_nan=False, ensure_ascii=False).encode()
    assert job_results.parse_result(strict) == (result, None)
    flat = job_results.flattened(result)
    rows = [sweep_table.TableRow("a", None, "completed", 1, 0, None, None, {"lr": "1"}, flat)] * 2
    table = sweep_table.columns_of(rows)
    assert len({column.name for column in table}) == len(flat) + 1
    for column in table:
        keys = sweep_table.sort_keys(table, column.name)
        assert keys == [(column, False)], keys
        sweep_table.sorted_rows(rows, keys)
    written = sweep_table.table_csv(table, rows).encode().decode("utf-8-sig")
    assert len({*map(len, csv.reader(io.StringIO(written, newline="")))}) == 1


def error_lines(raw):
    for exit_code in (1, 2, None):
        if found := error_line_in(raw, exit_code):
            assert found.text, found
            assert found.text.isprintable(), found
            cause_id(found.text)


def rosters(text):
    roster = read_roster(text, "file")
    assert len({person.name.casefold() for person in roster.people}) == len(roster.people) > 0
    for person in roster.people:
        assert person.name.isprintable(), person
        assert all(0 <= (budget.limit or 0) <= 1e12 for budget in person.budgets), person
    roster.problems.refuse_any()


def terminals(raw):
    """Output gives the same modes wherever it is cut, and what sets or undoes them does so."""

    def modes_after(*chunks):
        modes = TerminalModes()
        for chunk in chunks:
            modes.follow(chunk)
        return modes

    pieces, whole = [raw[at : at + 3] for at in range(0, len(raw), 3)], modes_after(raw)
    assert modes_after(*pieces).to_set() == whole.to_set()
    assert modes_after(whole.to_set()).is_full_screen == whole.is_full_screen
    assert not modes_after(raw, whole.to_undo()).is_full_screen
    for chunks in ([raw], pieces):
        lines = list(terminal_lines.shown_lines(chunks))
        assert len(lines) <= raw.count(b"\n") + 1
        assert not any(set("\r\n\x1b") & set(terminal_lines.plain_text(line)) for line in lines)


def old_output(raw):
    """A terminal's log is shown with only its queries left out, wherever it is cut."""
    shown = b"".join(log_without_queries([raw]))
    remaining = iter(raw)
    assert all(byte in remaining for byte in shown)
    if not {*raw} & {*b"\x05\x07\x1b"} and raw[-1:].isascii():
        assert shown == raw
    pieces = [raw[at : at + 3] for at in range(0, len(raw), 3)]
    assert b"\x05" not in b"".join(log_without_queries(pieces)) or b"\x1b]" in raw


def typed_keys(raw):
    """Keys reach the job as they were typed, unless there is a Ctrl-\\ among them."""
    keys = DetachKeys()
    passed = keys.filter(raw)
    assert len(passed) <= len(raw)
    if b"\x1c" not in raw and b"92" not in raw:
        assert (passed, keys.were_typed) == (raw, False)
    assert DetachKeys().filter(b"\x1cd" + raw) == b""


def keeper_frames(raw):
    """A keeper's socket gives the same frames wherever it is cut, and keeps what is left."""
    received, taken = bytearray(), []
    for at in range(0, len(raw), 3):
        received += raw[at : at + 3]
        taken += wire.take_frames(received)
    assert b"".join(wire.framed(*frame) for frame in taken) + received == raw


def stream_frames(raw):
    frame = frames.handler_frame(raw[0] if raw else 0, raw[1:])
    if frame.channel is frames.Channel.RESIZE:
        assert all(0 < cells < 2**16 for cells in streams.size_in(frame))
    else:
        frame.json()


def snapshots(raw):
    """Each entry of a manifest that is taken, and the end of each link, is inside the tree."""
    manifest = read_manifest(raw)
    assert read_manifest(manifest.encode()) == manifest
    entries = (*manifest.files, *manifest.links, *manifest.left_out)
    ends = [os.path.join(os.path.dirname(path), target) for path, target in manifest.links]
    for path in (*manifest.folders, *(entry.path for entry in entries), *ends):
        assert (os.path.normpath(os.path.join("/top/tree", path)) + "/").startswith("/top/tree/")


def uploads(raw):
    """A store holds a snapshot as whole only with every file's stated bytes.

    The input is the manifest, a NUL, and what follows it in the pipe.
    """
    encoded, _, rest = raw.partition(b"\0")
    sent, digest = bytearray(), digest_of(encoded)
    (sender := Pipe(io.BytesIO(), sent.extend)).send_bytes(encoded)
    sender.flush()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        store = ContentStore(folder, 1)
        receive_snapshot(Pipe(io.BytesIO(sent + rest), len), store, digest, 2**20, ())
        assert store.renew(digest)
        for file in read_manifest(encoded).files:
            with store.open(file) as stored:
                assert (digest_of(content := stored.read()), len(content)) == file[1:3]


def transfer_replies(raw):
    """The other end of a transfer may ask for anything, and list anything as written."""
    try:
        message = json.loads(raw)
        replies = packed(False) + packed(message) + packed(True)
    except (ValueError, RecursionError):
        return
    with suppress(DibsError):
        assert read_written(message).size >= 0
    files = read_manifest(json.dumps(UPLOAD).encode()).files
    send_snapshot(Pipe(io.BytesIO(replies), len), b"", lambda: files, lambda _: io.BytesIO(b"abc"))


def batch_scripts(text):
    script = read_script(text_of(text.encode()))
    remarks_on(script, request := request_of(script, []))
    size = size_of(request)
    assert min(size.nodes, size.cpus, *size.tasks_on_nodes) > 0, size
    if not request.has("nodefile") and "/" not in "".join(request.stated.values()):  # a file
        fitted = fitting.fit(request, NODES)
        assert 0 < fitted.size.cpus <= 8, fitted
        runner_fields(fitted.request, fitted.size, "/")


def steps(text):
    """A step that is laid out has each rank once, and no more than its job has."""
    request = step_options.step_request(parse(text.split(), flags_of("srun"))[0], {})
    step_options.limits_of(request)
    if request.has("nodefile") or "/" in text:  # it would read a file
        return
    whole = [Room([name], 4, range(2)) for name in ("n1", "n2", "n3")]
    layout = Layout(step_options.shape_of(request, {}, is_nested=False), whole, "7", lambda _: None)
    shares = layout.place(whole)
    assert sorted(rank for share in shares for rank in share.ranks) == [*range(layout.tasks)]
    assert all(share.ranks and share.cpus <= 4 and len(share.gpus) <= 2 for share in shares)


def host_lists(text):
    hosts = hostlist.expand_hosts(text)
    assert hostlist.expand_hosts(hostlist.compress_hosts(hosts)) == hosts
    assert sorted(hostlist.sorted_hosts(hosts)) == sorted(hosts)


def job_ids(text):
    with suppress(fetching.BadJobId):
        assert all(read_number(each.asked) for each in fetching.read_ids([text]))


def formats(text):
    """A column of `squeue` or `sinfo` is as wide as was asked, and one of `sacct` exactly so."""
    with redirect_stderr(io.StringIO()):
        for read, fields in product(
            (columns.short_format, columns.long_format), (job_fields.FIELDS, sinfo._FIELDS)
        ):
            for column in read(text, fields, "job"):
                assert column.width <= len(column.laid_out("7")) < 100_000 + len(text)
        columns.sort_rows([2, 1], text, [columns.ColumnField("i", "jobid", "JOBID", str)])
        arguments = Arguments(sacct._SYNTAX, [f"--format={text}"])
        fields = sacct._fields(arguments)
        with redirect_stdout(shown := io.StringIO()):
            sacct._print(arguments, fields, iter(()))
        width = sum(abs(field.width) + 1 for field in fields) or 1
        assert {*map(len, shown.getvalue().splitlines())} == {width}


def file_names(text):
    """A batch job and a step give a pattern the same file, and a shell takes it as one word."""
    pattern = text.replace("\0", "")
    request = read_request("sbatch", [("output", pattern), ("input", pattern)])
    if not pattern.isascii() or pattern.lower() in ("", "none", os.devnull):
        return
    made = file_patterns.check_pattern(output_fields(request, True).get("output", os.devnull))
    values = {"number": "7", "group_number": "5", "index": "1", "node": "n", "name": "x"}
    letters = dict(zip("jJAaNxnts", [*"7751nx00", "batch"], strict=True)) | {"u": getuser()}
    assert file_patterns.fill_pattern(made, values) == fill_letters(pattern, letters)
    assert len(shlex.split(reading_input(request, True)[2])) == 3


CARD = {"name": "A100", "memory": 2**36, "fault": None, "outsider": None, "drained": None}
NODE = {"place": "worker", "shared_fs": True, "labels": {"net": "ib"}, "devices": [CARD] * 2}
NODES = [NODE | {"name": name, "resources": {"cpu": "8", "memory": "8Gi"}} for name in ("n1", "n2")]
SNAPSHOT = {
    "original": "/a",
    "commit": "0" * 40,
    "branch": "refs/heads/main",
    "folders": ["a", "a/b"],
    "files": [["a/b/\udcff", "f" * 64, 3, 420, 10**18]],
    "links": [["a/l", "../a/b"]],
    "left_out": [["data", "/a/data", True]],
}
UPLOAD = SNAPSHOT | {"files": [["a/b/c", digest_of(b"abc"), 3, 420, 10**18]]}
ODD_MANIFEST = """kind: List
items:
- kind: Queue
  metadata: {name: a, labels: &l {x: "1"}, annotations: {<<: *l, dibs/max-time-limit: 2h}}
  spec:
    weight: 2
    reclaimable: no
    type: [1, {b: ~}]
    guarantee: {resource: {CPU: 500m}}
    affinity: {nodeGroupAffinity: {requiredDuringSchedulingIgnoredDuringExecution: [fast]}}
"""
TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 1, in <module>\n    assert x\n'
TORCHRUN = """torch.distributed.elastic.multiprocessing.errors.ChildFailedError:
============================================================
Root Cause (first observed failure):
  rank      : 1 (local_rank: 1)
  exitcode  : -9 (pid: 7)
  traceback : Signal 9 (SIGKILL) received by PID 7
============================================================
"""
# These get bytes, as they do in dibs. The others get text.
OF_BYTES = {results, error_lines, terminals, stream_frames, snapshots}
OF_BYTES |= {old_output, typed_keys, keeper_frames, uploads, transfer_replies}
# Each with inputs to start from.
PARSERS = {
    quantities: ["500m", "1.5", "16Gi", "16 GB", "1e3", "-0", "8Ei"],
    durations: ["90s", "1d 2h30m", "02:30:00", "2-00:00:00", ".5", "3650d"],
    manifests: [(EXAMPLES / "two-teams.yaml").read_text(), ODD_MANIFEST],
    snapshots: [json.dumps(SNAPSHOT)],
    results: [
        '{"loss": 0.25, "val": {"top": [1, NaN], "lr": "=1"}, "val.top": -1e999, "": null}',
        '{"lr": 1, "result.lr": true, "-a": "\\ud800", "status": {"a,b": 12345678901234567890}}',
    ],
    error_lines: [
        f"{TRACEBACK}AssertionError\n\nDuring handling of the above exception, another exception "
        f"occurred:\n\n{TRACEBACK}OSError: /a/b.csv:\n  0x7f 3 GiB\n",
        f"[rank0]: {TRACEBACK}[rank0]: RuntimeError: NCCL error\n{TRACEBACK}{TORCHRUN}",
        "  + Exception Group Traceback (most recent call last):\n  | ExceptionGroup: a\n"
        "  +-+---------------- 1 ----------------\n    | KeyError: 'b'\n",
        "Error executing job with overrides: []\nbad key\n\n"
        "Set the environment variable HYDRA_FULL_ERROR=1 for a complete stack trace.\n",
        " 10%|#  | 1/9 [00:01<00:08, 1it/s]\r\x1b[31mERROR\x1b[m no\nsh: 1: a: not found\nKilled\n",
    ],
    rosters: [
        "name,role,team,unix_user,gpu_hours,per,action\nada,lead,a,ada,1.5,week,warn\nbob,,none\n",
        '\ufeffLab\r\nUsername;Name;Budget (USD per day)\r\nada;"A; L";$1.000,50\r\nTotal;;9\r\n',
    ],
    terminals: [
        "\x1b[?1049;1000h\x1b[?25l\x1b[1;20r\x1b=\x1b[>1u\x1b[2 q\x1b(0a\x1b[?1049l",
        "a\r\x1b[31mb\r\n\x1b[2A\x1b[2Kc\x1b[G\x1b]0;title\x07\b\b\b\b\b\b\b\bd\n",
    ],
    old_output: ["a\x1b[6n\x1b]52;c;YQ==\x07\x1b]0;title\x07\x1bP$qm\x1b\\\x1b[?1004h\x05é"],
    typed_keys: ["ls\x1c\x1c\x1b[92;5u\x1b[92;5:3u\x1b[100u", "\x1b[27;5;92~a\x1cd"],
    keeper_frames: ["\x05\0\0\0\x02{}\0\0\0\0\x01a\x03\0"],
    uploads: [f"{json.dumps(UPLOAD)}\0b\0\0\0\x01ab\0\0\0\x02bc"],
    transfer_replies: [f'[["{digest_of(b"abc")}", 1]]', '["a/b", 3, null, "../c", null]'],
    stream_frames: ["\x04[24, 80]", '\x05{"exit_code": [0]}'],
    scenarios: [(EXAMPLES / "two-teams.scenario.yaml").read_text()],
    clusters: [(EXAMPLES / "lab-cluster.yaml").read_text()],
    traces: [
        "submit_time,duration,gpus,team,time_limit,priority\n0,60,1,a,1h,0\n5.5,1e3,2,b,,1\n",
        '\ufeffJobs\n\nTimestamp;Duration (min);GPUs;VC\n13/01/26 2:30 pm +01:00;1,5;"8";01\n',
        "submit,start,end,gpus,queue\n2026-01-01,2026-01-01T10:00Z,3rd Jan 2026 10:00:01,1,a\n",
        "JobID|Submit|Elapsed|AllocTRES|Account|State|Timelimit\n"
        "7|2026-01-01T10:00:00|1-02:00:00|cpu=2,gres/gpu:a100=2|a|COMPLETED|UNLIMITED\n",
    ],
    moments: [
        "02:30",
        "+2h",
        "2027-03-28 02:30",
        "2027-01-31T08:00+01:00",
        "9999-12-31@Asia/Tokyo",
    ],
    batch_scripts: [
        "#!/bin/sh\n#SBATCH -N2-4 -n8 -c2 --gres=gpu:a100:2 --mem=4G -t 1-2:3 -J 'a b' # c\na",
        "#!/bin/sh\r\n#SBATCH -a 0-9:2%3 -d afterok:1_2,singleton --signal=B:USR1@9 -b now+1hour",
        '#!/bin/sh\n#SBATCH -G3 --gpus-per-task=1 --export=A="1,2" -b 01/31T4:00pm\ncat <<E\nE\n',
        "#!/bin/sh\n#SBATCH --ntasks-per-gpu=2 --gpus-per-node=1 --tres-per-task=cpu=2 -O",
        "#!/bin/sh\n#SBATCH -C ib&(a100|b) -w n[1-2] -x n3 --exclusive --mem=0 -c 9k -L a:2",
    ],
    steps: [
        "-N2 -n4 -c2 --exact -m cyclic -w n[1-2] -x n3 --gpus-per-task=1 -K1 -W5 -I3",
        "-O -r1 -G2 --ntasks-per-gpu=2 --ntasks-per-node=3 --gpu-bind=map_gpu:1,0",
    ],
    host_lists: ["gpu[01-03,7],login a[1-2]b[9-10]", "10.0.0.[4-5]"],
    job_ids: ["123,4_5 6_[1-5,7%2] 8.batch 9_*"],
    formats: ["%.10i %%%5i|%z", "jobid:.10|,jobid,name:", "%all", "-i,+i", "JobID%-20,st,all"],
    file_names: ["logs/%x-%5j_%A_%3a.%N%%{a}.out", "a\\%j", "%u/%s %2t'$(b)%n%J"],
    windows: ["22:00-07:00", "2-2:30", "24 - 1"],
    templates: ['a {lr} {{lr}} ${lr} "$(b \'{lr}\')" `{lr}`|it\'s "a" $b\\'],
}


def fuzz(parser, arguments):
    def is_taken(data):
        with suppress(DibsError):
            parser(data if parser in OF_BYTES else data.decode(errors="replace"))
            return True
        return False

    def one(data):
        is_taken(data)

    # Mutations of refused inputs would seldom get past the parser's first check.
    assert any(is_taken(text.encode()) for text in PARSERS[parser]), "it refuses all its examples"
    atheris.Setup([sys.argv[0], *arguments], one)
    atheris.Fuzz()


def main():
    """libFuzzer never returns, so each parser gets a process."""
    by_name = {parser.__name__: parser for parser in PARSERS}
    names = [word for word in sys.argv[1:] if not word.startswith("-")] or list(by_name)
    if unknown := set(names) - by_name.keys():
        sys.exit(f"there is no parser {unknown.pop()}; choose from {', '.join(by_name)}")
    flags = ["-max_total_time=30", "-timeout=20", "-verbosity=0", "-print_final_stats=1"]
    flags += [word for word in sys.argv[1:] if word.startswith("-")]
    failed = []
    for name in names:
        print(f"== {name}", flush=True)
        with tempfile.TemporaryDirectory(prefix="dibs-corpus-") as corpus:
            for nth, text in enumerate(PARSERS[by_name[name]]):
                Path(corpus, str(nth)).write_text(text)
            arguments = [f"-artifact_prefix={tempfile.gettempdir()}/dibs-{name}-", *flags, corpus]
            child = get_context("fork").Process(target=fuzz, args=(by_name[name], arguments))
            child.start()
            child.join()
            failed += [name] if child.exitcode else []
    sys.exit(f"faults in: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
