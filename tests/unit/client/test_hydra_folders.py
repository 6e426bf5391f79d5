"""When a sweep's Hydra jobs are given folders of their own, and when that is left to the user."""

import pytest

from dibs.client.hydra_folders import OWN_FOLDER, kept_apart

SCRIPT = 'import hydra\n@hydra.main(version_base=None, config_path="conf")\ndef main(cfg): ...\n'
PLAIN = {"train.py": SCRIPT, "conf/config.yaml": "# for hydra\ndata: ${hydra:runtime.cwd}/data\n"}


def submit(folder, line, files=None, **fields):
    for name, text in (PLAIN | (files or {})).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    body, said = {"command": line.split(), "cwd": str(folder), "sweep": {"s": [1, 2]}} | fields, []
    return " ".join(kept_apart(body, said.append)["command"]).replace(OWN_FOLDER, "OWN"), said


@pytest.mark.parametrize(
    "line",
    [
        "python train.py OWN seed={s} +extra=1 ~unused",
        "./train.py OWN seed={s}",
        "uv run python -u -m train OWN seed={s}",
        "torchrun --nproc-per-node 2 train.py OWN seed={s}",
    ],
)
def test_a_plain_hydra_script_gets_the_override(tmp_path, line):
    sent, said = submit(tmp_path, line.replace(" OWN", ""))
    assert (sent, ["a folder of its own" in each for each in said]) == (line, [True])


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("python train.py s={s}", {"conf/config.yaml": "hydra:\n  run: {dir: mine}"}),
        ("python train.py s={s}", {"conf/exp/a.yaml": "defaults:\n  - override /hydra: mine"}),
        ("python train.py s={s}", {"train.py": "import argparse\n" + SCRIPT}),
        ("python train.py s={s}", {"train.py": SCRIPT.replace("version_base=None, ", "")}),
        ("python train.py s={s}", {"train.py": SCRIPT.replace('"conf"', "FOLDER")}),
        ("python train.py s={s}", {"train.py": SCRIPT.replace('"conf"', '"missing"')}),
        ("python train.py s={s}", {"train.py": SCRIPT.replace('"conf"', 'None, config_name="c"')}),
        ("python train.py --config-path other s={s}", None),
        ("python train.py hydra/output=mine s={s}", None),
        ("python wrapper.py train.py s={s}", None),
        ("cp train.py s={s}", None),
    ],
)
def test_where_that_might_be_wrong_the_command_stays_and_the_user_is_warned(tmp_path, line, files):
    sent, (warning,) = submit(tmp_path, line, files)
    assert (sent, OWN_FOLDER in warning) == (line, True)


def test_a_shells_line_and_a_multirun_get_the_override_that_suits_them(tmp_path):
    line = ["cd . && python train.py -m s={s}"]
    sent, (warning,) = submit(tmp_path, "", command=line, shell=True)
    assert (sent, "'hydra.sweep.dir=multirun/" in warning) == (line[0], True)


@pytest.mark.parametrize(
    ("line", "files", "fields"),
    [
        ("python train.py s={s}", {"train.py": "print('not hydra')"}, {}),
        ("python train.py hydra.run.dir=out/{s}", None, {}),
        ("python train.py s={s}", None, {"image": "pytorch"}),
        ("python train.py s=1", None, {"sweep": None}),
    ],
)
def test_other_submissions_are_left_alone(tmp_path, line, files, fields):
    assert submit(tmp_path, line, files, **fields) == (line, [])


@pytest.mark.parametrize(
    ("text", "is_warned"),
    [
        ('set -e\npython "train.py" \\\n  seed=$1; echo done', True),
        ("# python train.py\necho $#", False),
        ("python train.py hydra.run.dir=out/$1", False),
    ],
)
def test_hydra_is_found_behind_a_shell_script(tmp_path, text, is_warned):
    for line, fields in (("bash run.sh {s}", {}), ("{script} {s}", {"script": text})):
        sent, said = submit(tmp_path, line, {"run.sh": text}, **fields)
        assert (sent, [OWN_FOLDER in each for each in said]) == (line, [True] * is_warned)
