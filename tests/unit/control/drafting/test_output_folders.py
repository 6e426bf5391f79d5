"""Sweeps whose command names one output folder for several jobs."""

import pytest

from dibs.control.drafting import output_folders
from dibs.model.job import JobSpec

AXES = {"lr": ["1", "2"], "seed": ["1", "2"], "model": ["only"]}


@pytest.mark.parametrize(
    ("words", "missing"),
    [
        (["--output_dir", "out"], "{lr} and {seed}"),
        (["--save-dir=out/{lr}"], "{seed}"),
        (["trainer.default_root_dir=out/{seed}"], "{lr}"),
        (["hydra.run.dir=out/${now:%H-%M-%S}"], "{lr} and {seed}"),
        (["sh", "-c", "train --outdir 'out/{lr}' | tee log"], "{seed}"),
        (["--out", "runs/{seed}"], "{lr}"),
        (["--logdir=runs"], "{lr} and {seed}"),
        (["train.save_path=best-{lr}.pt"], "{seed}"),
        (["--output", "json", "--out", "/dev/null", "--output", "--fast"], None),
        (["--checkpoint_path", "base.pt", "model.out=10"], None),
        (["--output_dir", "out/{lr}-{seed}"], None),
        (["sh", "-c", "train --output-dir out/$DIBS_JOB_ID"], None),
        (["hydra.run.dir=out/${now:%H}-${oc.env:DIBS_JOB_ID}"], None),
        (["--data-dir", "data", "--cache_dir=cache", "--output_dir"], None),
    ],
)
def test_the_names_that_a_folder_lacks_are_given(words, missing):
    found = output_folders.warnings(JobSpec(command=("env", *words), cwd="/"), AXES)
    assert [each.partition("; ")[2] for each in found] == (
        [f"put {missing} in it"] if missing else []
    )
