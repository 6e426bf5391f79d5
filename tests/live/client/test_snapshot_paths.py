"""A job with a snapshot runs the copy, however it names its code; results go where it says."""

import json
import os
import subprocess
import sys

import pytest

from dibs.client.snapshots.paths import Redirection
from dibs.client.snapshots.scan import take_snapshot

FILES = {
    ".gitignore": "data/\ncurrent\n",
    "t.py": "print('old')",
    "my conf/a.yaml": "old",
    "conf/b.yaml": "old",
    "src/lib/__init__.py": "",
    "src/lib/part.py": "WORD = 'old'",
    "flat/mapped.py": "WORD = 'old'",
    "data/set.txt": "",
    "out/.gitkeep": "",
}
# As setuptools writes it, a finder maps a name to its place in the tree.
FINDER = """
import importlib.util, sys
class Finder:
    def find_spec(name, path=None, target=None):
        return importlib.util.spec_from_file_location(name, {!r}) if name == "mapped" else None
sys.meta_path.append(Finder)
"""


@pytest.fixture
def tree(tmp_path, monkeypatch):
    root = tmp_path / "my project"
    for name, text in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    for words in (["init", "-q"], ["add", "."]):
        subprocess.run(["git", "-C", root, *words], check=True)
    (root / "results").mkdir()
    (root / "results" / "last.json").write_text("{}")
    (tmp_path / "alias").symlink_to(root)
    (tmp_path / "run.py").symlink_to(root / "t.py")
    (root / "absolute.py").symlink_to(tmp_path / "alias" / "t.py")
    (root / "current").symlink_to("conf")
    monkeypatch.setenv("DIBS_SNAPSHOT_ROOT", str(tmp_path / "copies"))
    monkeypatch.setenv("HOME", str(tmp_path))
    return root


def edit_all(tree):
    for name, text in FILES.items():
        (tree / name).write_text(text.replace("old", "new"))


def test_paths_to_code_lead_to_the_copy_and_all_others_to_the_original(tree):
    snapshot = take_snapshot(str(tree))
    paths = Redirection(snapshot, str(tree.parent / "alias"), {"m": ["a", "b"]})
    places = {"TREE": tree, "COPY": snapshot.copy, "TOP": tree.parent}

    def placed(text):
        for name, path in places.items():
            text = text.replace(name, str(path))
        return text

    for written, wanted in [
        ("TREE/t.py", "COPY/t.py"),
        ("--config=TREE/my conf/a.yaml", "--config=COPY/my conf/a.yaml"),
        ("TOP/alias/t.py", "COPY/t.py"),
        ("TOP/run.py", "COPY/t.py"),
        ("../my project/t.py", "COPY/t.py"),
        ("TREE/conf/{m}.yaml", "COPY/conf/{m}.yaml"),
        ("--root|TREE", "--root|COPY"),
        ("-ITREE/src", "-ICOPY/src"),
        ("TREE/t.py,TREE/data/set.txt", "COPY/t.py,TREE/data/set.txt"),
        ('{"a": "TREE/t.py", "out": "TREE/t.py"}', '{"a": "COPY/t.py", "out": "TREE/t.py"}'),
        ("../sets|--out=../runs/", "TOP/sets|--out=TOP/runs/"),
        ("conf/../t.py|TREE2/t.py|/mntTREE/t.py", None),
        ("TREE/data|TREE/out|TREE/results|TREE/new/{m}", None),
        ("--output_dir|TREE|-o|TREE/results/last.json|--save=TREE/conf", None),
    ]:
        assert paths.command(placed(written).split("|")) == placed(wanted or written).split("|")
    assert paths.variable("PATH", placed("TREE/src:/bin")) == placed("COPY/src:/bin")
    assert paths.variable("PYTHONPATH", "../lib:src") == placed("TOP/lib:src")
    assert paths.variable("OUT_DIR", str(tree)) == str(tree)


def test_the_copy_runs_however_the_command_names_it(shared, tree):
    venv, top = tree.parent / "venv", tree.parent
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (site,) = venv.glob("lib/*/site-packages")
    (site / "editable.pth").write_text(f"{tree}/src\nimport finder\n")
    (site / "finder.py").write_text(FINDER.format(f"{tree}/flat/mapped.py"))
    (top / "beside.txt").write_text("beside")
    line = f"""
        python ~/my\\ project/t.py; python "{tree}/t.py"; python absolute.py
        python -c 'import lib.part, mapped; print(lib.part.WORD, mapped.WORD)'
        cat current/b.yaml "$CONF" '{tree}'/data/set.txt ../beside.txt; echo
        echo made > "{tree}/results/last.json"; echo made > ../made
        cd "$HOME/my project" && python t.py
    """
    env = {"PATH": f"{venv}/bin:{os.environ['PATH']}", "HOME": top, "CONF": tree / "conf/b.yaml"}
    options = ("submit", "--snapshot", "--at", "+1h", "--gpus", "1")
    here = {"cwd": tree, "env": env | {"DIBS_SNAPSHOT_ROOT": top / "copies"}}
    (tree / "c.json").write_text(json.dumps({"command": ["python", f"{tree}/t.py"]}))
    jobs = [
        shared.json(*options, *words, **here)["job_id"]
        for words in (("--", "python", tree / "t.py"), ("c.json",), ("--shell", line))
    ]
    edit_all(tree)
    for job in jobs:
        shared.call("PATCH", f"/api/v1/jobs/{job}", {"at": ""})
    assert list(map(shared.output, jobs)) == [
        "old\n",
        "old\n",
        "old\nold\nold\nold old\noldoldbeside\nold\n",
    ]
    assert (tree / "results/last.json").read_text() == (top / "made").read_text() == "made\n"


def test_a_retry_takes_its_paths_into_a_snapshot_to_the_next_and_out_again(shared, tree):
    here = {"cwd": tree, "env": {"DIBS_SNAPSHOT_ROOT": tree.parent / "copies"}}
    line = f"cat '{tree}/conf/b.yaml' && exit {{index}}"
    group = shared.json("submit", "--array", "1-2", "--shell", line, **here)["group_id"]
    shared.dibs("wait", group, code=1)
    for flag, at_retry, at_start, wanted in (
        ("--snapshot", "a", "b", "a"),
        ("--snapshot", "c", "d", "c"),
        ("--cwd=.", "e", "f", "f"),
    ):
        (tree / "conf/b.yaml").write_text(at_retry)
        jobs = shared.json("retry", group, "--at", "+1h", flag, **here)["job_ids"]
        (tree / "conf/b.yaml").write_text(at_start)
        shared.call("PATCH", f"/api/v1/groups/{group}", {"at": ""})
        said = [shared.log(shared.wait(job)["job_id"]).decode() for job in jobs]
        assert said == [wanted] * 2


def test_submission_names_a_variable_that_leads_to_the_copy(shared, tree):
    env = {"DIBS_SNAPSHOT_ROOT": tree.parent / "copies", "SCORES": tree / "results/last.json"}
    said = shared.dibs("submit", "--snapshot", "--", "true", cwd=tree, env=env).stderr
    assert "the job gets the snapshot's copy of" in said
