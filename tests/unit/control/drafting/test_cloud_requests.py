"""What a cloud job sends to SimpleTuner's predictor, and what is refused before it is paid for."""

import json

import pytest

from dibs.backends.replicate.predictions import inputs_for
from dibs.control.drafting import cloud_data
from dibs.control.drafting.cloud import cloud_launch_for
from dibs.model.errors import Invalid, Rejected
from dibs.model.job import Payload
from tests.support.programs.predictor import CLOUD_CONFIG, PHOTOS, error_of
from tests.support.rig import Rig

BUCKET = {"provider": "s3", "bucket": "weights", "access_key": "key", "secret_key": "secret"}
CACHE = {"id": "text", "type": "local", "dataset_type": "text_embeds", "cache_dir": "cache"}
LOCAL = {"id": "mine", "type": "local", "instance_data_dir": "/"}
AWS = {"type": "aws", "aws_bucket_name": "b", "aws_endpoint_url": "https://s3.example"}
KEYS = {"aws_access_key_id": "key", "aws_secret_access_key": "secret"}
LYCORIS = {"algo": "lokr", "multiplier": 1, "linear_dim": 8, "linear_alpha": 1}
TYPES_THAT_WORK = "aws, huggingface and webshart"


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


def submit(rig, changes, files=None, **options):
    config = {key: value for key, value in (CLOUD_CONFIG | changes).items() if value is not None}
    files = {"config.json": json.dumps(config)} | (files or {})
    return rig.cloud.launches[rig.submit(target="cloud", config_files=files, **options)]


def sent(launch):
    """The predictor's inputs, and the config among them."""
    inputs = inputs_for(launch.training, launch.ref.handle, launch.hf_token)
    assert error_of(inputs) is None
    return inputs, json.loads(inputs["config_json"])


def data(*datasets):
    return {"data_backend_config": list(datasets)}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (data(LOCAL), TYPES_THAT_WORK),
        (data(PHOTOS, LOCAL | {"dataset_type": "conditioning"}), "'mine' has the type local"),
        (data({"instance_data_root": "/"}), TYPES_THAT_WORK),
        (data({"type": "csv", "csv_file": "https://example.org/t.csv"}), TYPES_THAT_WORK),
        (data({"type": "ftp"}), TYPES_THAT_WORK),
        (data({"type": "HuggingFace"}), "did you mean 'huggingface'"),
        (data(CACHE, PHOTOS | {"disabled": True}), "no dataset to train on"),
        ({"data_backend_config": None}, "no dataset to train on"),
        ({"data_backend_config": "nowhere.json"}, "was not found"),
        ({"data_backend_config": PHOTOS}, "must hold a JSON list"),
        (data("photos"), "must be a JSON object"),
        (data(AWS | {"aws_access_key_id": "{env:UNSET}"}), "needs aws_access_key_id"),
        (data(PHOTOS | {"dataset_name": "/data/photos"}), "dataset_name of the dataset"),
        (data({"type": "webshart", "webshart": {"source": "./shards"}}), "source of the dataset"),
        (data(PHOTOS | {"data_files": {"train": ["/d/a.parquet"]}}), "data_files of the dataset"),
        (data(AWS | KEYS | {"aws_endpoint_url": "http://minio:9000"}), "private network"),
        (data(AWS | KEYS | {"aws_endpoint_url": "http://[::1]"}), "private network"),
        ({"publishing_config": BUCKET | {"endpoint_url": "http://10.0.0.5"}}, "private network"),
        (data(PHOTOS, CACHE | {"caption_filter_list": "words.txt"}), "caption_filter_list"),
        ({"pretrained_model_name_or_path": "/models/flux"}, "names a local file"),
        ({"pretrained_vae_model_name_or_path": "models/vae"}, "names a local file"),
        ({"init_lora": "old.safetensors"}, "init_lora names a local file"),
        ({"user_prompt_library": "config/prompts.json"}, "names a local file"),
        ({"resume_from_checkpoint": "checkpoint-100"}, "names a local file"),
        ({"post_checkpoint_script": "./upload.sh {local_checkpoint_path}"}, "names a local file"),
        ({"lora_type": "lycoris"}, "needs a lycoris_config"),
        ({"lora_type": "lycoris", "lycoris_config": {"algo": "lokr"}}, "needs multiplier"),
        ({"hub_model_id": None}, "weights would be lost"),
        ({"hub_model_id": None, "publishing_config": []}, "weights would be lost"),
        ({"push_to_hub": False}, "weights would be lost"),
        ({"push_to_hub": "False"}, "weights would be lost"),
        ({"hub_model_id": None, "push_to_hub": True}, "needs a hub_model_id"),
        ({"hub_model_id": "my model"}, "must name a repository"),
        ({"hf_token": None}, "set HF_TOKEN"),
        ({"hf_token": " "}, "set HF_TOKEN"),
        ({"publishing_config": "publishing.json"}, "names a local file"),
        ({"publishing_config": "[{,"}, "not valid JSON"),
        ({"publishing_config": {"provider": "dropbox", "token": "t"}}, "must be one of s3"),
        ({"publishing_config": BUCKET | {"secret_key": "{env:UNSET}"}}, "needs secret_key"),
    ],
)
def test_a_run_whose_data_cannot_arrive_or_whose_weights_cannot_leave_is_refused(
    rig, tmp_path, changes, cause
):
    (tmp_path / "models" / "vae").mkdir(parents=True)
    with pytest.raises((Invalid, Rejected), match=cause):
        submit(rig, changes, cwd=str(tmp_path))


def test_caches_and_disabled_datasets_may_be_local_and_models_on_the_hub(rig):
    datasets = [PHOTOS, CACHE, LOCAL | {"disabled": True}]
    changes = {"data_backend_config": "d.json", "pretrained_model_name_or_path": "lab/base"}
    changes |= {"resume_from_checkpoint": "latest", "deepspeed_config": '{"zero": 2}'}
    inputs, _ = sent(submit(rig, changes, {"d.json": "\ufeff" + json.dumps(datasets)}))
    assert json.loads(inputs["dataloader_json"]) == datasets


def test_a_public_bucket_is_taken_with_a_warning_about_a_prefix(rig):
    assert list(cloud_data.warnings(submit(rig, data(AWS | KEYS)).training)) == []
    launch = submit(rig, data(AWS | KEYS | {"aws_data_prefix": "images"}))
    (warning,) = cloud_data.warnings(launch.training)
    assert "aws_data_prefix" in warning


def test_what_describes_the_labs_machine_is_not_sent(rig):
    here = {"--accelerate_visible_devices": [3], "accelerate_strategy": "manual"}
    here |= {"command": ["true"], "output_dir": "/scratch", "num_machines": 2, "num_processes": 1}
    here |= {"accelerate_extra_args": "--gpu_ids=3"}
    _, config = sent(submit(rig, here | {"--seed": 7}, hardware_profile="h100-x4"))
    del config["__job_id__"]
    assert config == {
        "hub_model_id": "lab/model",
        "push_to_hub": True,
        "num_processes": 4,
        "accelerate_extra_args": "--gpu_ids=3 --num_processes=4 --gpu_ids=all",
        "seed": 7,
    }


@pytest.mark.parametrize(
    ("changes", "as_input", "pushes"),
    [
        ({}, "lab/model", True),
        ({"hub_model_id": None, "push_to_hub": "true", "tracker_project_name": "p"}, "p", True),
        ({"push_checkpoints_to_hub": False}, None, True),
        ({"push_to_hub": False, "publishing_config": BUCKET, "hf_token": None}, None, False),
    ],
)
def test_nothing_goes_to_the_hub_against_the_config(rig, changes, as_input, pushes):
    inputs, config = sent(submit(rig, changes))
    assert (inputs.get("hub_model_id"), config["push_to_hub"]) == (as_input, pushes)


def test_a_bucket_gets_the_final_weights_with_keys_from_the_jobs_environment(rig):
    stated = json.dumps([BUCKET | {"secret_key": "{env:S3_SECRET}"}])
    changes = {"hub_model_id": None, "publishing_config": stated}
    _, config = sent(submit(rig, changes, env={"S3_SECRET": "secret"}))
    assert config["publishing_config"] == [BUCKET | {"required": True}]
    assert "SIMPLETUNER_PUBLISH_FINAL_ARTIFACTS=true" in config["accelerate_extra_args"]


def test_a_config_that_variables_would_blow_up_is_refused(rig):
    with pytest.raises(Invalid, match="values come to more than"):
        submit(rig, {"validation_prompt": "{env:BIG}" * 10**4}, env={"BIG": "x" * 10**5})


def test_a_lycoris_config_may_stand_in_the_config(rig):
    inputs, _ = sent(submit(rig, {"lora_type": "lycoris", "lycoris_config": LYCORIS}))
    assert json.loads(inputs["lycoris_config"]) == LYCORIS


def test_a_job_that_was_admitted_with_a_local_dataset_is_refused_as_it_starts(rig):
    launch = submit(rig, {})
    stored = Payload(config_files={"config.json": json.dumps(CLOUD_CONFIG | data(LOCAL))})
    launch = cloud_launch_for(rig.job(launch.ref.job_id), launch.ref, stored, launch.remote)
    assert (launch.training, TYPES_THAT_WORK in launch.refusal) == (None, True)


@pytest.mark.parametrize(
    ("settings", "hours"),
    [
        ({}, 1),
        ({"default_time_limit": 7200}, 2),
        ({"default_time_limit": 3 * 86400}, 24),
        ({"max_time_limit": 3 * 86400}, 1),
        ({"max_time_limit": 1800}, 0.5),
    ],
)
def test_every_cloud_job_has_a_deadline_that_replicate_accepts(tmp_path, settings, hours):
    rig = Rig(tmp_path, **settings)
    launch = submit(rig, {})
    assert launch.remote.deadline == rig.job(launch.ref.job_id).spec.time_limit == hours * 3600
    with pytest.raises(Invalid, match="at most 24h"):
        submit(rig, {}, time_limit="25h")
