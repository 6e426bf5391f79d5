import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

import pytest

from dibs.node.keeper.launcher_hook import HookFolder

ORDERS = {"pinned": ["A"], "gang": False, "on_cpu": True, "adds_multi_gpu": False}


@pytest.fixture
def provide(tmp_path):
    return partial(HookFolder().provide, private=partial(tempfile.mkdtemp, dir=tmp_path))


def test_the_next_job_gets_the_same_folder_only_with_the_same_orders_and_account(
    provide, monkeypatch
):
    first = provide(ORDERS)
    assert provide(dict(ORDERS)) == first
    second = provide(ORDERS | {"gang": True})
    assert '"gang": true' in Path(second, "orders.json").read_text()
    other_account = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other_account)
    assert provide(ORDERS | {"gang": True}) not in (first, second)


@pytest.mark.parametrize(
    "spoil",
    [
        shutil.rmtree,
        lambda folder: Path(folder, "orders.json").unlink(),
        lambda folder: Path(folder, "sitecustomize.py").write_text("raise SystemExit"),
        lambda folder: Path(folder, "numpy.py").touch(),
        lambda folder: os.chmod(folder, 0o777),
    ],
)
def test_a_folder_that_a_job_has_changed_is_not_given_to_the_next(provide, spoil):
    spoil(first := provide(ORDERS))
    second = provide(ORDERS)
    assert second != first
    assert "_share_threads" in Path(second, "sitecustomize.py").read_text()
