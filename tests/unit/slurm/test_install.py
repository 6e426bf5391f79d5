"""`dibs slurm install` writes Slurm's commands, and leaves every other program alone."""

import subprocess
import sys

import pytest

from dibs.model.errors import Invalid
from dibs.slurm import COMMANDS
from dibs.slurm.install import install


def test_the_commands_run_anywhere_and_can_be_installed_again(tmp_path):
    folder = tmp_path / "my tools" / "bin"
    install(str(folder))
    install(str(folder))
    assert {path.name for path in folder.iterdir()} == set(COMMANDS)
    (tmp_path / "json.py").write_text("raise SystemExit('a module of the project was imported')")
    env = {"PYTHONPATH": str(tmp_path)}
    assert subprocess.check_output([folder / "sbatch", "-V"], cwd=tmp_path, env=env).startswith(
        b"slurm 22.05"
    )


@pytest.mark.parametrize("kind", ["program", "link", "broken link", "folder"])
def test_nothing_is_written_in_a_folder_that_has_one_of_those_names(tmp_path, kind):
    (folder := tmp_path / "bin").mkdir()
    (real := tmp_path / "real").write_bytes(b"\x7fELF")
    {
        "program": lambda path: path.hardlink_to(real),
        "link": lambda path: path.symlink_to(real),
        "broken link": lambda path: path.symlink_to(tmp_path / "unmounted"),
        "folder": lambda path: path.mkdir(),
    }[kind](folder / "sinfo")
    with pytest.raises(Invalid, match="already has sinfo"):
        install(str(folder))
    assert ([path.name for path in folder.iterdir()], real.read_bytes()) == (["sinfo"], b"\x7fELF")


def test_a_real_command_is_reported_only_if_it_comes_first(tmp_path, monkeypatch):
    (real := tmp_path / "real").mkdir()
    (real / "srun").touch(0o755)
    own = str(tmp_path / "own")
    for path, expected in {
        f"{real}:{own}": (True, [f"{real}/srun"]),
        f"{own}:{real}": (True, []),
        f"{tmp_path}": (False, []),
    }.items():
        monkeypatch.setenv("PATH", path)
        assert install(own)[1:] == expected


def test_sbatch_loads_nothing_that_is_slow_to_import():
    code = "import sys, dibs.slurm.batch.sbatch; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "dibs.client.connection" in loaded
    assert not loaded & {"click", "msgspec", "asyncio", "ssl", "subprocess", "dataclasses"}
