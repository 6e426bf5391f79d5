"""Error lines, from what real programs print."""

import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dibs.model.backend_messages import AttemptEnded, AttemptRef, Ending
from dibs.node.error_lines.choice import READ_BYTES, error_line_in, read_error_line
from dibs.node.job_files import JobFiles

PYTHON = [sys.executable, "-I", "-S", "-u"]
LOG_ONE = """
import logging, sys
def load():
    try: open("/no/cache")
    except OSError: logging.exception("no cache")
load()
"""
NO_CACHE = "FileNotFoundError: [Errno 2] No such file or directory: '/no/cache'"
PRINT_ONE = "import traceback\ntry: 1 / 0\nexcept Exception: traceback.print_exc()\n"
SEGFAULT = "import ctypes; ctypes.string_at(0)"
CHILD = f"import subprocess; subprocess.run({PYTHON} + ['-c', {{!r}}], check=True)"


def said(output, exit_code=1):
    line = error_line_in(output if isinstance(output, bytes) else output.encode(), exit_code)
    return line and line.text


def run(*command, cwd):
    done = subprocess.run(
        ["sh", "-c", 'ulimit -c 0; exec "$@"', "sh", *command],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd=cwd,
        env={"PATH": os.environ["PATH"], "LC_ALL": "C.UTF-8"},
    )
    assert done.returncode
    return said(done.stdout, done.returncode if done.returncode > 0 else None)


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ("print('epoch 1'); {}['lr']", "KeyError: 'lr'"),
        ("raise AssertionError", "AssertionError"),
        ("class Diverged(Exception): pass\nraise Diverged('at 3')", "Diverged: at 3"),
        ("import nothere", "ModuleNotFoundError: No module named 'nothere'"),
        ("def f(:", "SyntaxError: invalid syntax"),
        ("try: {}[1]\nexcept KeyError as e: raise ValueError('b') from e", "ValueError: b"),
        ("try: {}[1]\nfinally: raise OSError('b')", "OSError: b"),
        (
            "raise ExceptionGroup('x', [ExceptionGroup('y', [ValueError('a')]), TypeError('b')])",
            "ValueError: a",
        ),
        (
            "import asyncio\nasync def f(): raise OSError('gone')\nasync def main():\n"
            "  async with asyncio.TaskGroup() as g: g.create_task(f())\nasyncio.run(main())",
            "OSError: gone",
        ),
        (
            r"raise RuntimeError('Error(s) in loading Net:\n\tMissing key(s): w.\n\tMore')",
            "RuntimeError: Error(s) in loading Net: Missing key(s): w.",
        ),
        (
            r"raise RuntimeError('CUDA error: bad\nCUDA kernel errors might be late\nError: more')",
            "RuntimeError: CUDA error: bad",
        ),
        (r"raise ImportError('\nIt needs CUDA.\n')", "ImportError: It needs CUDA."),
        (r"raise ValueError('\x1b[31mred\x1b[0m \x07 ü')", r"ValueError: red \x07 ü"),
        (
            r"print('\r 10%|#  | 1/10 [00:01<00:09, 1it/s]', end=''); 1 / 0",
            "ZeroDivisionError: division by zero",
        ),
        (
            "import atexit; atexit.register(lambda: 1 / 0)\n"
            "class A:\n  def __del__(self): [][0]\na = A(); raise ValueError('real')",
            "ValueError: real",
        ),
        (
            "import atexit; atexit.register(print, 'wandb: failed\\nsaved\\nError: bye'); {}[1]",
            "KeyError: 1",
        ),
        (LOG_ONE + "raise ValueError('real')", "ValueError: real"),
        (
            LOG_ONE + "sys.exit(1)",
            NO_CACHE,
        ),
        (LOG_ONE + "print('step 1'); sys.exit(1)", "exit code 1, after: step 1"),
        (LOG_ONE + "sys.exit('the loss diverged')", "the loss diverged"),
        (PRINT_ONE + "print('epoch 2'); raise SystemExit('no such dataset')", "no such dataset"),
        (PRINT_ONE + "print('went on'); raise SystemExit(3)", "exit code 3, after: went on"),
        (LOG_ONE + "sys.exit('Training failed.')", NO_CACHE),
        (LOG_ONE + SEGFAULT, None),
        ("print('0 errors'); " + SEGFAULT, None),
        (
            "import faulthandler; faulthandler.enable(); " + SEGFAULT,
            "Fatal Python error: Segmentation fault",
        ),
        (
            "import argparse; argparse.ArgumentParser('t').parse_args(['-x'])",
            "t: error: unrecognized arguments: -x",
        ),
        (CHILD.format("raise KeyError('inner')"), "KeyError: 'inner'"),
        (
            "import concurrent.futures as f\nf.ProcessPoolExecutor(1).submit(int, 'x').result()",
            "ValueError: invalid literal for int() with base 10: 'x'",
        ),
        ("raise SystemExit(1)", None),
    ],
)
def test_the_error_line_of_a_python_program(tmp_path, source, line):
    (tmp_path / "t.py").write_text(source)
    assert run(*PYTHON, "t.py", cwd=tmp_path) == line


@pytest.mark.parametrize(
    ("shell", "script", "line"),
    [
        ("bash", "echo start; trian --lr 1", "bash: line 1: trian: command not found"),
        ("sh", "trian; code=$?; echo done; exit $code", "sh: 1: trian: not found"),
        ("bash", "set -u; echo $DATA", "bash: line 1: DATA: unbound variable"),
        ("bash", "cat nothing", "cat: nothing: No such file or directory"),
        ("bash", "sh -c 'kill -SEGV $$'; exit $?", "Segmentation fault"),
        ("sh", "echo 'cannot find a cache'; sh -c 'kill -KILL $$'; exit $?", "Killed"),
        (
            "sh",
            f"{sys.executable} -IS -c '[][1]' || echo 'ERROR: it failed'; exit 1",
            "IndexError: list index out of range",
        ),
        ("sh", f"{sys.executable} -IS -c '[][1]' || exit 2", "IndexError: list index out of range"),
        (
            "sh",
            "module load x; for n in 1 2; do echo epoch $n; done; exit 4",
            "exit code 4, after: epoch 2",
        ),
    ],
)
def test_the_error_line_of_a_shell_script(tmp_path, shell, script, line):
    assert run(shell, "-c", script, cwd=tmp_path) == line


def traceback(last, label="", outermost="<module>"):
    lines = ["Traceback (most recent call last):", f'  File "t.py", line 1, in {outermost}']
    return "".join(f"{label}{line}\n" for line in [*lines, "    run()", *last.split("\n")])


def summary(exitcode):
    """The end of torchrun's output."""
    return "E1231 22:33:49.383000 30 api.py:1002] failed (exitcode: 1) local_rank: 1\n" + traceback(
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n"
        f"{'=' * 60}\nt.py FAILED\n{'-' * 60}\nFailures:\n[1]:\n  exitcode  : -15 (pid: 3)\n"
        f"{'-' * 60}\nRoot Cause (first observed failure):\n[0]:\n  rank      : 1 (local_rank: 1)\n"
        f"  exitcode  : {exitcode} (pid: 4) \n  error_file: <N/A>\n{'=' * 60}"
    )


SHAPES = "RuntimeError: mat1 and mat2 shapes cannot be multiplied (2x3 and 4x5)"
CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [127.0.0.1]:600"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total"
WATCHDOG = (
    "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=3, OpType=ALLREDUCE, NumelIn=1,"
    " NumelOut=1, Timeout(ms)=600000) ran for 600027 milliseconds before timing out."
)
ABORT = (
    f"[rank0]:[E101 01:02:03.4 ProcessGroupNCCL.cpp:616] [Rank 0] {WATCHDOG}\n"
    "terminate called after throwing an instance of 'c10::DistBackendError'\n"
    "  what():  [PG ID 0 Rank 0] Process group watchdog thread terminated with exception: "
    f"[Rank 0] {WATCHDOG}\nException raised from checkTimeout at ProcessGroupNCCL.cpp:618\n"
    + "frame #0: c10::Error::Error(c10::SourceLocation) + 0x96 (0x7f in libc10.so)\n"
    * 50
)
NCCL = (
    "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:77, invalid usage\n"
    "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.\nLast error:\n"
    "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000"
)
RICH = (
    "\x1b[31m╭─\x1b[0m──── \x1b[1;31mTraceback \x1b[0m(most recent call last) ─────╮\n"
    "│ /t.py:4 in <module> │\n│ ❱ 4 raise ValueError(x) │\n╰──────╯\n"
    "\x1b[1;91mValueError: \x1b[0mso long that it \nis wrapped\n"
)
HYDRA = "\nSet the environment variable HYDRA_FULL_ERROR=1 for a complete stack trace.\n"
OVERRIDES = "Error executing job with overrides: ['lr=3']\n"
RANK = "[rank0]: ", "[rank1]: "


@pytest.mark.parametrize(
    ("output", "line"),
    [
        (traceback(SHAPES, RANK[1]) + traceback(CLOSED, RANK[0]) + summary(1), SHAPES),
        (traceback(CLOSED, RANK[0]) + traceback(OOM, RANK[1]) + summary(1), OOM),
        (traceback(OOM, RANK[1]) + traceback("KeyError: 1", RANK[0]) + summary(1), OOM),
        (traceback(OOM, RANK[1]) + "step 5\n" * 999 + traceback(CLOSED, RANK[0]) + summary(1), OOM),
        (traceback(OOM, RANK[1]) + "step 5\n" + ABORT + summary(-6), OOM),
        (traceback("KeyError: 1") + "step 5\n" + traceback(OOM, RANK[1]) + summary(1), OOM),
        ("step 5\n" + ABORT + summary(-6), WATCHDOG),
        (traceback(CLOSED, RANK[0]) + summary(-11), "a process of torchrun was killed by SIGSEGV"),
        (
            traceback("KeyError: 1") + "step 1\n" + summary(-9),
            "a process of torchrun was killed by SIGKILL",
        ),
        (
            traceback("KeyError: 1", outermost="load") + "step 1\nError: no data\n" + summary(1),
            "Error: no data",
        ),
        ("step 5\n" + OVERRIDES + HYDRA, "exit code 1, after: step 5"),
        (summary(3), "a process of torchrun failed, and did not say why"),
        (traceback(CLOSED, RANK[1]) + summary(1), CLOSED),
        (traceback(CLOSED) + summary(1), CLOSED),
        ("bye\n" + traceback(CLOSED, RANK[0]) + summary(1), "exit code 1, after: bye"),
        (
            traceback(CLOSED, RANK[0]) + summary(3),
            "a process of torchrun failed, and did not say why",
        ),
        (traceback("KeyErrorKeyError: : 'a''a'\n") + summary(1), "KeyError: 'a'"),
        (traceback(NCCL, RANK[0]) + summary(1), " ".join(NCCL.split("\n"))),
        (traceback(OOM, "1: ") + "srun: error: box: task 1: Exited with exit code 1\n", OOM),
        (traceback(OOM) + "make: *** [Makefile:2: train] Error 1\n", OOM),
        (traceback(OOM) + "wandb: a line of its summary\n" * 400, OOM),
        (traceback(OOM) + "Epoch 0:  10%|█  | 1/10 [00:01<00:09, 1.0it/s, loss=2]\n", OOM),
        ("INFO ready\n" + traceback(f"{OOM}\nIt cannot go on"), OOM),
        (traceback(f"{OOM}\nCUDA kernel errors might be late", outermost="main"), OOM),
        ("lr is 0\n" + summary(1), "exit code 1, after: lr is 0"),
        (traceback(OOM, "[2026-01-31 10:00:00] "), OOM),
        (RICH, "ValueError: so long that it is wrapped"),
        (OVERRIDES + traceback("ValueError: lr", outermost="main") + HYDRA, "ValueError: lr"),
        (
            OVERRIDES + "Error in call to target 'Net':\nValueError('x')\n" + HYDRA,
            "Error in call to target 'Net': ValueError('x')",
        ),
        (
            "Could not override 'lr'.\nKey 'lr' is not in struct\n    full_key: lr\n" + HYDRA,
            "Could not override 'lr'. Key 'lr' is not in struct",
        ),
        (
            "thread 'main' panicked at a.rs:2:5:\nno GPU\nnote: run with",
            "thread 'main' panicked at a.rs:2:5: no GPU",
        ),
        (traceback(SHAPES).replace("\n", "\r\n"), SHAPES),
    ],
)
def test_the_error_line_among_those_of_launchers_and_other_ranks(output, line):
    assert said(output) == line


def test_a_rank_says_whether_it_failed_itself_or_for_its_peer():
    own, other = (error_line_in(traceback(t, RANK[0]).encode(), 1) for t in (OOM, CLOSED))
    assert (own.is_fatal, own.blames_peer, other.is_fatal, other.blames_peer) == (1, 0, 0, 1)


def test_a_long_message_is_cut_between_words():
    assert said(traceback("ValueError: " + "word " * 90 + "s" * 99)).endswith(" word word ...")


PIECES = [*(summary(1) + RICH + HYDRA + ABORT[:600]).splitlines(True), "\r", "\x1b[A", "  | "]
PIECES += ["  + Exception Group Traceback (most recent call last):\n", f"  +-+{'-' * 9}\n", *RANK]


@given(st.lists(st.sampled_from([each.encode() for each in PIECES]) | st.binary(max_size=9)))
def test_any_output_gives_one_printable_line_or_none(pieces):
    line = said(b"".join(pieces))
    assert line is None or (line and line.isprintable())


def test_only_the_end_of_a_large_log_is_read(tmp_path):
    def bytes_read():
        with open("/proc/thread-self/io") as counters:
            return int(counters.readline().split()[1])

    files = JobFiles(str(tmp_path), "", "")
    with open(files.log_path("job", 1), "wb") as log:
        log.seek(20 * 2**30)
        log.write(b"\n" + traceback(OOM).encode())
    end = AttemptEnded(ref=AttemptRef("job", 1, "h"), ending=Ending.EXITED, exit_code=1)
    before = bytes_read()
    assert read_error_line(files, end).text == OOM
    assert 0 < bytes_read() - before < 2 * READ_BYTES <= 2**20


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ("assert len('ab') == 3", "AssertionError: assert len('ab') == 3"),
        ("if True: assert not 1", "AssertionError: assert not 1"),
        ("assert 0, 'too few'", "AssertionError: too few"),
        ("def f():\n  raise AssertionError\nassert f()", "AssertionError"),
    ],
)
def test_an_assertion_without_a_message_is_told_by_its_statement(tmp_path, source, line):
    (tmp_path / "check.py").write_text(source)
    assert run(*PYTHON, "check.py", cwd=tmp_path) == line
