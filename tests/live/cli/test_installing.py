"""The ways of getting dibs, each from nothing."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.support.lab import ROOT

# They install no driver, and how long pip takes depends on the network.
pytestmark = [pytest.mark.sqlite_only, pytest.mark.timeout(900)]

HELLO = ("run", "--", "python3", "-c", 'print("hello")')


def call(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


@pytest.fixture
def checkout(tmp_path):
    copy = tmp_path / "a checkout"
    listed = call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), listed.split("\0")):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    return copy


def test_the_script_sets_itself_up_once_and_works_from_any_directory(idle, checkout):
    (idle.work / "dibs").symlink_to(checkout / "scripts" / "dibs")
    (idle.work / "click.py").write_text("raise SystemExit('the current directory was imported')")
    first = idle.dibs(*HELLO, program=["./dibs"])
    assert (first.stdout, "setting up" in first.stderr) == ("hello\n", True)
    second = idle.dibs("run", "--", "pwd", program=[checkout / "scripts" / "dibs"])
    assert (second.stdout, "setting up" in second.stderr) == (f"{idle.work}\n", False)


def test_it_works_when_pip_builds_it_from_a_git_url(idle, checkout):
    call("git", "init", "--quiet", cwd=checkout)
    call("git", "add", ".", cwd=checkout)
    author = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    call("git", *author, "commit", "--quiet", "--message", "all", cwd=checkout)
    venv = idle.folder / "venv"
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = (sys.executable, "-m", "pip", "--python", venv / "bin" / "python")
    options = ("--no-compile", "--constraint", ROOT / "constraints.txt")
    call(*pip, "install", *options, f"git+{checkout.as_uri()}")
    shutil.rmtree(checkout)
    assert idle.dibs(*HELLO, program=[venv / "bin" / "dibs"]).stdout == "hello\n"
    idle.attach(idle.json("server", "status")["url"])
    styles = re.search(r"static/\w+/all.css", idle.http.get("/").text)[0]
    assert "--accent" in idle.http.get(styles).text
