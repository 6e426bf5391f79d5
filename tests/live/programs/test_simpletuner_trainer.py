"""SimpleTuner's own, unmodified trainer, on the CPU, under the default launcher."""

import json
import re
import shutil
import subprocess

import pytest

from tests.support.lab import eventually
from tests.support.programs.training import (
    INSTALLER,
    PATIENCE,
    evict,
    give_trainer,
    save_accelerate_config,
)

# One after another, so that they leave a core to the other tests.
pytestmark = [pytest.mark.timeout(3 * PATIENCE), pytest.mark.xdist_group("simpletuner")]

WEIGHTS = "pytorch_lora_weights.safetensors"
# The trainer fills this in from its own environment, once it has loaded every config.env.
SEEN = "output/{env:CUDA_VISIBLE_DEVICES}"


@pytest.fixture(scope="module")
def example(tmp_path_factory, needs):
    needs(shutil.which("micromamba"), "micromamba, to install SimpleTuner")
    folder = tmp_path_factory.mktemp("example")
    subprocess.run([INSTALLER, "example", folder], check=True, capture_output=True)
    return folder


@pytest.fixture
def lab(idle, example, needs):
    shutil.copytree(example, idle.work, dirs_exist_ok=True)
    idle.config = idle.work / "config" / "tiny" / "config.json"
    return give_trainer(idle, needs).start()


def test_the_example_trains_on_its_own_gpu_whatever_the_project_and_accelerate_say(lab):
    ignored = {"accelerate_visible_devices": [2], "accelerate_strategy": "auto"}
    values = json.loads(lab.config.read_text()) | ignored | {"output_dir": SEEN}
    lab.config.write_text(json.dumps(values))
    (lab.work / "config" / "config.env").write_text(
        "export CUDA_VISIBLE_DEVICES=0\nENV=other\nCONFIG_BACKEND=env\nTRAINING_NUM_PROCESSES=4\n"
        "PYTHONPATH=.\n"
    )
    save_accelerate_config(lab, distributed_type="NO", gpu_ids="1")
    done = lab.dibs("run", "tiny", env={"CONFIG_PATH": "/no/such"})
    assert (lab.work / "output" / "2" / WEIGHTS).stat().st_size
    assert "evicted" not in done.stderr


def test_a_toml_config_trains_on_two_gpus_and_goes_on_from_its_checkpoint_when_evicted(lab):
    values = json.loads(lab.config.read_text())
    values |= {"max_train_steps": 6, "checkpoint_step_interval": 2, "output_dir": SEEN}
    # Holds the first attempt at its first checkpoint, so that the eviction cannot come too late.
    pause = lab.work / "pause"
    pause.write_text('#!/bin/sh\n[ "$DIBS_ATTEMPT" = 2 ] || kill -STOP $PPID\n')
    pause.chmod(0o755)
    values["post_checkpoint_script"] = str(pause)
    lab.config.unlink()
    toml = "".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items())
    lab.config.with_suffix(".toml").write_text(toml)
    lab.config.with_suffix(".env").write_text("export TRAINING_NUM_PROCESSES=2\n")
    save_accelerate_config(lab, distributed_type="NO", gpu_ids="3")
    job_id, output = lab.json("submit", "tiny")["job_id"], lab.work / "output" / "0,1"

    def has_a_checkpoint():
        assert lab.status(job_id) == "running", lab.log(job_id).decode()
        return (output / "checkpoint-2").exists()

    eventually(has_a_checkpoint, timeout=PATIENCE)
    evict(lab, job_id)
    attempts = lab.wait(job_id, timeout=PATIENCE)["attempts"]
    log = lab.log(job_id).decode()
    assert [attempt["outcome"] for attempt in attempts] == ["evicted", "completed"], log
    assert re.search(r"Loading LoRA weights from Path: \S+/checkpoint-[24]\b", log), log
    assert (output / WEIGHTS).stat().st_size
    ranks = sorted(path.name for path in (output / "checkpoint-6").glob("random_states_*"))
    assert ranks == ["random_states_0.pkl", "random_states_1.pkl"]


def test_a_config_of_variables_trains_from_its_snapshot(lab):
    values = json.loads(lab.config.read_text())
    lab.config.unlink()
    named = {"DATALOADER_CONFIG": "data_backend_config", "MAX_NUM_STEPS": "max_train_steps"}
    lines = [f"export {name}={values.pop(key)}" for name, key in named.items()]
    lines += ["OUTPUT_DIR=own", 'TRAINER_EXTRA_ARGS=""']
    del values["output_dir"]
    lines += [f'TRAINER_EXTRA_ARGS+=" --{key}={value}"' for key, value in values.items()]
    lab.config.with_suffix(".env").write_text("\n".join(lines))
    (lab.work / "config" / "config.env").write_text("OUTPUT_DIR=of-the-project\n")
    blocker = lab.gated(gpus=4)
    job_id = lab.json("submit", "tiny")["job_id"]
    shutil.rmtree(lab.config.parent)
    lab.open_gate()
    lab.wait(blocker)
    assert lab.wait(job_id, timeout=PATIENCE)["status"] == "completed", lab.log(job_id).decode()
    assert (lab.work / "own" / WEIGHTS).stat().st_size
