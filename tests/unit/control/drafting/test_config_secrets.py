"""A secret in one of the server's configs stays with the owner of its file."""

import json

import pytest
from msgspec import json as wire

from dibs.accounts import NOBODY
from dibs.control.drafting.config_files import ConfigFolder, Guest
from dibs.control.drafting.spec import Context, draft_submission
from dibs.home import account_name
from dibs.model.errors import Rejected
from dibs.model.job import Payload
from dibs.model.settings import Settings
from dibs.model.submission import Submission

SECRET = "s3cr3t-value"
STRANGER = Guest("daemon")


def payload_and_warnings(root, guest, account=None, site=None, **options):
    context = Context(Settings(config_env_file=site), str(root), account=account, guest=guest)
    draft = draft_submission(Submission(config_name="c", **options), context)
    return wire.decode(draft.payload, type=Payload), draft.warnings


def write(root, file, content):
    (root / "c").mkdir(exist_ok=True)
    if not file.startswith("config.") or file == "config.env":
        (root / "c" / "config.json").write_text('{"data_backend_config": "data.json"}')
    (root / "c" / file).write_text(content if isinstance(content, str) else json.dumps(content))


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("config.json", {"hf_token": SECRET}),
        ("config.json", {"_metadata": {"apiKey": SECRET}, "config": {}}),
        ("config.json", {"--publishing_config": json.dumps({"secret_key": SECRET})}),
        ("config.json", {"webhook_config": [{"webhook_url": f"https://chat/{SECRET}"}]}),
        ("config.json", {"command": ["train", "--hub-token", SECRET]}),
        ("config.json", {"tracker": f"https://ada:{SECRET}@tracker/"}),
        ("config.json", {"auth": f"Bearer {SECRET}"}),
        ("config.json", {"data": f"https://bucket/a.tar?X-Amz-Signature=0123456789{SECRET}"}),
        ("config.toml", f"hf_token = '{SECRET}'"),
        ("config.toml", f'"--hf_token" = "{SECRET}"'),
        ("config.toml", f"'hf_token' = '''\n{SECRET}'''"),
        ("config.json", {"api_key": [SECRET]}),
        ("config.json", {"tracker_config": str({"token": SECRET})}),
        ("config.env", f"export WANDB_API_KEY={SECRET}"),
        ("config.env", f"# HF_TOKEN='{SECRET}'"),
        ("config.env", f'TRAINER_EXTRA_ARGS="--a --hub_token {SECRET}"'),
        ("config.env", f"MINE=hf_{'a' * 34}"),
        ("data.json", [{"type": "aws", "aws_secret_access_key": f"/{SECRET}"}]),
    ],
)
def test_a_config_with_a_secret_is_refused_to_others(tmp_path, file, content):
    write(tmp_path, file, content)
    with pytest.raises(Rejected, match=f"'c/{file}' holds a secret") as refusal:
        payload_and_warnings(tmp_path, STRANGER)
    assert SECRET not in str(refusal.value)
    assert SECRET not in str(ConfigFolder(str(tmp_path)).shown_values("c"))
    for owner in (None, Guest(account_name())):
        assert payload_and_warnings(tmp_path, owner)[0].config_files


def test_a_root_server_refuses_it_too_and_a_shared_account_owns_nothing(tmp_path):
    write(tmp_path, "config.json", {"hf_token": SECRET})
    with pytest.raises(Rejected, match=r"a secret \(hf_token\)"):
        payload_and_warnings(tmp_path, Guest(None), NOBODY)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("config.json", {"hf_token": "", "tokenizer_max_length": 77, "use_auth_token": "true"}),
        ("config.json", {"validation_prompt": "a secret garden, token: gold", "pad_token": "<p>"}),
        ("config.toml", "hf_token = \"\"\nresolution = 512\napi_key = []\nsecret = ''\nseed = 1"),
        ("config.json", {"api_key": [], "hf_token": None, "has_secret": False, "model": "flux"}),
        ("data.json", [{"caption_key": "long", "aws_secret_access_key": "{env:AWS_KEY}"}]),
        ("config.env", "# Set your token first\nHF_TOKEN=$HF_TOKEN\nTOKENIZERS_PARALLELISM=false"),
        ("config.env", "GOOGLE_APPLICATION_CREDENTIALS=~/key.json\nURL=http://host:80/a@b"),
    ],
)
def test_a_config_that_only_speaks_of_secrets_is_for_everyone(tmp_path, file, content):
    write(tmp_path, file, content)
    given = payload_and_warnings(tmp_path, STRANGER)[0].config_files
    assert file.replace(".toml", ".json") in given


def test_others_get_the_sites_variables_without_its_secrets(tmp_path):
    write(tmp_path, "config.json", {})
    site = tmp_path / "site.env"
    site.write_text(f"HF_TOKEN={SECRET}\nLOGIN=ada:$HF_TOKEN\nHF_HOME=/hf\nA_KEY=${{MINE:-}}\n")
    own = {"site": str(site), "inherited_env": {"HF_TOKEN": "hers", "MINE": "hers too"}}
    payload, warnings = payload_and_warnings(tmp_path, STRANGER, **own)
    assert payload.config_env == {"HF_HOME": "/hf", "A_KEY": "hers too"}
    assert "does not get LOGIN from config_env_file" in warnings[0]
    assert payload_and_warnings(tmp_path, None, **own)[0].config_env["HF_TOKEN"] == SECRET
