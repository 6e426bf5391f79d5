import pytest

from dibs.model.failure_causes import by_cause, cause_id

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate"
KILLED = "it ran out of memory, and the kernel killed it: signal 9 (SIGKILL)"
ALIKE = [
    (f"{OOM} 2.00 GiB. GPU 0 has 39.4 GiB", f"{OOM} 20 MiB. GPU 3 has 80 GiB. Process 7 has 1 GiB"),
    ("OSError: [Errno 2] No such file: '/a/b.png'", "OSError: [Errno 2] No such file: 'c/d/e.jpg'"),
    ("No such file: 'runs/adam/best.ckpt'", "No such file: '/runs/sgd/last.ckpt'"),
    ("OSError: cannot read img12.png", "OSError: cannot read img7.png"),
    ("ValueError: lr 0.1 diverged at step 1,200", "ValueError: lr 1e-05 diverged at step 7"),
    ("ValueError: loss -3.5 in run_3", "ValueError: loss 12 in run_41"),
    ("TypeError: <Net object at 0x7f3a2c> is bad", "TypeError: <Net object at 0xdeadbe> is bad"),
    ("RuntimeError: shapes (2x3 and 4x5)", "RuntimeError: shapes (128x768 and 64x10)"),
    ("RuntimeError: size [2, 3] on cuda:0", "RuntimeError: size [64, 128, 7] on cuda:1"),
    ("lock of job 7c21a3f9 at 10.0.0.1:80", "lock of job 00ab12cd at 192.168.1.20:29500"),
    (f"{KILLED}; it held 1 GiB at its peak", KILLED),
    ("rank 1 on a: killed by signal 11 (SIGSEGV)", "killed by signal 11 (SIGSEGV)"),
    ("exit code 1, after: epoch 3 loss 0.25", "exit code 1, after: epoch 11 loss 1.5"),
    ("bash: line 1: trian: command not found", "bash: line 22: trian: command not found"),
]
UNLIKE = [
    ("No such file: 'data/a/train.csv'", "No such file: 'runs/a/best.ckpt'"),
    ("cannot read shard3.tar", "cannot read epoch3.pt"),
    ("KeyError: 'lr'", "KeyError: 'batch'"),
    ("KeyError: 'lr'", "ValueError: 'lr'"),
    ("No module named 'cv2'", "No module named 'h5py'"),
    ("No module named 'a.b'", "No module named 'a.c'"),
    ("expected float16", "expected float32"),
    ("exit code 1", "exit code 2"),
    ("killed by signal 9 (SIGKILL)", "killed by signal 11 (SIGSEGV)"),
    ("HTTP Error 404: /a", "HTTP Error 500: /a"),
    ("bash: line 1: a: command not found", "bash: line 1: b: command not found"),
    ("RuntimeError: CUDA error: out of memory", "RuntimeError: CUDA error: invalid device"),
    ("urllib3.exceptions.SSLError: x", "urllib3.exceptions.ProxyError: x"),
    ("could not start: command not found: a", "could not start: command not found: b"),
]


@pytest.mark.parametrize(("one", "other"), ALIKE)
def test_lines_that_differ_in_numbers_addresses_or_paths_have_one_cause(one, other):
    assert cause_id(one) == cause_id(other)


@pytest.mark.parametrize(("one", "other"), UNLIKE)
def test_different_errors_have_different_causes(one, other):
    assert cause_id(one) != cause_id(other)


def test_a_long_row_of_numbers_is_not_tried_as_a_files_name_in_every_way():
    """With a pattern that backtracks, this would take hours."""
    assert cause_id("1-" * 20_000) == cause_id("2-" * 20_000)


def test_the_commonest_cause_comes_first_with_its_first_jobs():
    causes = by_cause([("a", "KeyError: 'x'"), *((f"j{n}", f"bad {n}") for n in range(7))])
    assert [(each.error_line, each.size, each.job_ids) for each in causes] == [
        ("bad 0", 7, ["j0", "j1", "j2", "j3", "j4"]),
        ("KeyError: 'x'", 1, ["a"]),
    ]
