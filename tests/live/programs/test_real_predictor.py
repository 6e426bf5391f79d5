"""dibs's request to Replicate, fed to the real runner of SimpleTuner's predictor, on the CPU."""

import json
import os
import re
import shutil
import subprocess
from contextlib import suppress

import httpx
import pytest

from tests.support.fakes.replicate import the_prediction
from tests.support.lab import eventually
from tests.support.ports import spare_port
from tests.support.programs.predictor import UNKNOWN_KEYS
from tests.support.programs.training import INSTALLER, THRIFTY, TOOLS, trainer_bin

KEYS = {"S3_KEY": "lab-key", "S3_SECRET": "lab-secret"}


def start_minio(lab):
    address = f"127.0.0.1:{spare_port()}"
    env = {"MINIO_ROOT_USER": KEYS["S3_KEY"], "MINIO_ROOT_PASSWORD": KEYS["S3_SECRET"]}
    env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    command = [TOOLS / "minio", "server", lab.folder / "s3", "--address", address]
    lab.spawn(command, env, stdout=subprocess.DEVNULL)

    def ready():
        with suppress(httpx.TransportError):
            return httpx.get(f"http://{address}/minio/health/cluster", trust_env=False).is_success

    eventually(ready, "MinIO", timeout=150)
    return f"http://{address}"


@pytest.mark.sqlite_only
@pytest.mark.timeout(900)
def test_the_real_trainer_finds_its_data_and_its_weights_come_back(
    cloudy, replicate, needs, tmp_path
):
    needs(shutil.which("micromamba"), "micromamba, to install SimpleTuner and MinIO")
    subprocess.run([INSTALLER, "example", container := tmp_path / "container"], check=True)
    config, (images, cache) = (
        json.loads((container / "config" / "tiny" / name).read_text())
        for name in ("config.json", "dataloader.json")
    )
    shutil.rmtree(container / "config")

    s3, keys = (
        start_minio(cloudy),
        {"access_key_id": "{env:S3_KEY}", "secret_access_key": "{env:S3_SECRET}"},
    )
    keys = {f"aws_{name}": value for name, value in keys.items()}
    del images["instance_data_dir"]
    images |= {"type": "aws", "aws_endpoint_url": s3, "aws_bucket_name": "lab", **keys}
    images |= {"aws_region_name": "us-east-1"}
    config |= {
        "data_backend_config": "d.json",
        "command": ["true"],
        "accelerate_visible_devices": [0],
    }
    config["publishing_config"] = {"provider": "s3", "endpoint_url": s3, "bucket": "lab", **keys}
    cloudy.write_config("tiny", config, d_json=json.dumps([images, cache]))
    cloudy.dibs("submit", "tiny", "--target", "cloud", env=KEYS)
    prediction = the_prediction(replicate)
    assert prediction["error"] is None

    (container / "inputs.json").write_text(json.dumps(prediction["input"]))
    env = {"PATH": f"{trainer_bin()}:{os.defpath}", "HOME": str(container), "HF_HUB_OFFLINE": "1"}
    env |= THRIFTY | {"CUDA_VISIBLE_DEVICES": "", "AWS_EC2_METADATA_DISABLED": "true"}
    command = ["python", TOOLS / "run_predictor.py", "inputs.json"]
    subprocess.run(command, cwd=container, env=env, check=True)
    report = json.loads((container / "report.json").read_text())
    assert [
        k for k in report["stored"] if re.fullmatch("[^/]+/pytorch_lora_weights.safetensors", k)
    ]
    # What the stand-in refuses, and dibs with it, the real one refuses.
    assert "Unsafe zip path" in report["archive"]
    options = set(re.findall(r"--(\w+)", report["usage"]))
    assert ("hub_model_id" in options, options & set(UNKNOWN_KEYS)) == (True, set())
