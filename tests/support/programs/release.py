"""The program of the first release, from the repository's own history."""

import compileall
import subprocess

import pytest

from tests.support.lab import ROOT

COMMIT = "6a6e99d"


@pytest.fixture(scope="session")
def released_source(tmp_path_factory, needs):
    """A folder that, first on PYTHONPATH, makes every command, server and keeper that release's."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", COMMIT, "src"], capture_output=True)
    needs(archive.returncode == 0, f"a clone with the commit {COMMIT}")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    compileall.compile_dir(folder, quiet=1)  # or PYTHONDONTWRITEBYTECODE has each start compile it
    return folder / "src"
