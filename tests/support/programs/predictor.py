"""What SimpleTuner's predictor makes of its inputs, for the stand-in for Replicate.

`test_real_predictor.py` holds these verdicts against the real one.
"""

import json

INPUTS = {
    **dict.fromkeys(("images", "config_json", "dataloader_json", "lycoris_config"), str),
    **dict.fromkeys(("hub_model_id", "hf_token", "s3_bucket", "s3_access_key"), str),
    **dict.fromkeys(("s3_secret_key", "s3_region", "s3_endpoint_url", "s3_base_path"), str),
    "s3_public_base_url": str,
    "max_train_steps": int,
    "return_logs": bool,
}
# The trainer's parser rejects every key that it does not know. These are the ones that dibs knows.
UNKNOWN_KEYS = ("command", "hf_token", "accelerate_strategy", "accelerate_visible_devices")
CACHES = ("text_embeds", "image_embeds", "conditioning_image_embeds", "distillation_cache")

PHOTOS = {"id": "photos", "type": "huggingface", "dataset_name": "lab/photos"}
# The least that it trains on, and whose weights come back.
CLOUD_CONFIG = {
    "data_backend_config": [PHOTOS],
    "hub_model_id": "lab/model",
    "hf_token": "hf_of_the_config",
}


def error_of(inputs):
    """Why it would fail on a machine that has booted, or None if it would train."""
    try:
        config = json.loads(inputs.get("config_json", "{}"))
        datasets = json.loads(inputs.get("dataloader_json", "null"))
        lycoris = json.loads(inputs.get("lycoris_config", "{}"))
    except ValueError as error:
        return f"an input is not JSON: {error}"
    config = {key.removeprefix("--"): value for key, value in config.items()}
    if (inputs.get("hub_model_id") or config.get("push_to_hub")) and not inputs.get("hf_token"):
        return "there is no token for the Hub"
    if datasets is None:
        return "a path in the archive is unsafe" if inputs.get("images") else "there is no data"
    if unknown := [key for key in UNKNOWN_KEYS if key in config]:
        return f"unrecognized arguments: {unknown}"
    if config.get("lora_type") == "lycoris" and "algo" not in lycoris:
        return "there is no LyCORIS config"
    enabled = [each for each in datasets if not (each.get("disabled") or each.get("disable"))]
    kinds = {each.get("type") for each in enabled if each.get("dataset_type") not in CACHES}
    # With a dataloader, the archive is never unpacked.
    if not kinds or not kinds <= {"aws", "huggingface", "webshart"}:
        return "a dataset has no samples"
    return None


def output_of(inputs):
    if repository := inputs.get("hub_model_id"):
        return f"https://huggingface.co/{repository}"
    return "The weights are in output/cog/cog-0123456789, on a disk that is now gone"
