"""Named configs, their snapshots and the launcher."""

import json
import os
import sys

import pytest

# Prints what it was started with, as a launcher or as a config's command.
REPORT = """
import json, os, sys
folder = os.environ["DIBS_SNAPSHOT_DIR"]
files = {name: open(os.path.join(folder, name)).read() for name in os.listdir(folder)}
print(json.dumps(dict(argv=sys.argv[1:], cwd=os.getcwd(), env=dict(os.environ), files=files)))
"""
REPORTING = [sys.executable, "-c", REPORT]
# Stands in for `simpletuner train`, and refuses what that does. The real one has tests of its own.
TRAINER = f"""#!{sys.executable}
import json, os, pathlib, shlex, sys
_, verb, flag, folder, extra = sys.argv
assert (verb, flag) == ("train", "--env")
backend = os.environ.get("SIMPLETUNER_CONFIG_BACKEND", "json")
path = pathlib.Path(folder, f"config.{{backend}}")
if pathlib.Path(folder).suffix or not path.is_file():
    sys.exit("no configuration for that environment")
known = {{"num_processes", "tracker_run_name", "data_backend_config", "checkpointing_use_tempdir",
         "checkpoint_epoch_interval", "resume_from_checkpoint", "output_dir"}}
keys = json.loads(path.read_text()) if backend == "json" else ()
if unknown := {{key.removeprefix("--") for key in keys}} - known:
    sys.exit(f"unrecognized arguments: {{unknown}}")
flags = shlex.split(extra.removeprefix("accelerate_extra_args="))
if "--multi_gpu" in flags and {{"--num_processes=1", "--use_deepspeed"}} & set(flags):
    sys.exit("accelerate refuses --multi_gpu here")
{REPORT}"""


@pytest.fixture
def trainer(lab):
    """A server whose configs find the stand-in."""
    (lab.work / "simpletuner").write_text(TRAINER)
    (lab.work / "simpletuner").chmod(0o755)
    (lab.work / "vars").write_text(f"export PATH=\"{lab.work}:$PATH\"\nTOKEN='a$b' # secret\n")
    lab.limits(config_env_file=str(lab.work / "vars"))
    return lab


def submit(lab, name, **options):
    return lab.post("/api/queue/submit", {"config_name": name, **options})


def report_of(lab, reply):
    assert reply["success"], reply["error"]
    report = json.loads(lab.output(reply["job_id"]))
    return report | {"config": json.loads(report["files"].get("config.json", "null"))}


def test_the_default_launcher_gets_the_snapshot_and_the_grant(trainer):
    values = {"--num_processes": "2", "--tracker_run_name": 7}
    devices = {"--accelerate_visible_devices": "3,1"}
    trainer.write_config("flux", {"_metadata": {"by": "ui"}, "config": values | devices})
    reply = submit(trainer, "flux")
    report = report_of(trainer, reply)
    *argv, flags = report["argv"]
    assert argv == ["train", "--env", report["env"]["DIBS_SNAPSHOT_DIR"]]
    assert "=--multi_gpu --num_processes=2 --num_machines=1 --gpu_ids=all " in flags
    assert report["cwd"] == str(trainer.home)
    assert report["config"] == values | {"--checkpointing_use_tempdir": True}
    assert (report["env"]["CUDA_VISIBLE_DEVICES"], report["env"]["TOKEN"]) == ("3,1", "a$b")
    job = trainer.job(reply["job_id"])
    assert (job["config_name"], job["metadata"]["run_name"]) == ("flux", "7")
    assert trainer.get("/api/configs/flux")["config"]["num_processes"] == "2"


def test_a_configs_variables_set_its_gpu_count_and_add_to_the_flags_of_the_grant(trainer):
    variables = 'TRAINING_NUM_PROCESSES=3\nACCELERATE_EXTRA_ARGS="--multi_gpu --gpu_ids=7 {}"'
    trainer.write_config("three", {}, config_env=variables.format("--use_deepspeed"))
    trainer.write_config("one", {"num_processes": 1}, config_env=variables.format(""))
    three = report_of(trainer, submit(trainer, "three"))
    assert three["env"]["CUDA_VISIBLE_DEVICES"] == "0,1,2"
    assert "=--gpu_ids=7 --use_deepspeed --num_processes=3 " in three["argv"][-1]
    one = report_of(trainer, reply := submit(trainer, "one"))
    assert one["argv"][-1].endswith("--num_processes=1 --num_machines=1 --gpu_ids=all")
    assert "TRAINING_NUM_PROCESSES=3 of config.env is ignored" in reply["warnings"][0]


def test_checkpoints_are_renamed_into_place_only_where_that_cannot_fail(trainer):
    cases = [{"checkpoint_epoch_interval": 1}, {"resume_from_checkpoint": ""}]
    for nth, values in enumerate([*cases, {"checkpointing_use_tempdir": False}]):
        trainer.write_config(f"c{nth}", values)
        assert report_of(trainer, submit(trainer, f"c{nth}"))["config"] == values


def test_configs_in_toml_and_in_variables_are_found_copied_and_swept(trainer):
    root = trainer.home / "config"
    (root / "vars").mkdir(parents=True)
    (root / "vars" / "multidatabackend.json").write_text("[1]")
    (root / "vars" / "config.env").write_text(
        "TRAINING_NUM_PROCESSES=2\nDATALOADER_CONFIG=config/vars/multidatabackend.json\n"
        "TRACKER_RUN_NAME=named\nOUTPUT_DIR=out/{n}\nTRAINER_EXTRA_ARGS=--a\nTRAINER_EXTRA_ARGS+=--b"
    )
    report = report_of(trainer, reply := submit(trainer, "vars", sweep={"n": [4]}))
    env = report["env"]
    assert env["DATALOADER_CONFIG"] == f"{env['DIBS_SNAPSHOT_DIR']}/multidatabackend.json"
    assert (env["CUDA_VISIBLE_DEVICES"], env["OUTPUT_DIR"]) == ("0,1", "out/4")
    assert env["TRAINER_EXTRA_ARGS"] == "--checkpointing_use_tempdir=true --a --b"
    assert trainer.job(reply["job_id"])["name"] == "named"
    assert trainer.get("/api/configs/vars")["config"]["tracker_run_name"] == "named"
    assert "JSON or TOML" in submit(trainer, "vars", target="cloud")["error"]

    (root / "vars" / "config.toml").write_text('output_dir = "out/{n}"  # a comment\n')
    report = report_of(trainer, submit(trainer, "vars", sweep={"n": [5]}))
    assert report["config"]["output_dir"] == "out/5"
    assert report["files"]["multidatabackend.json"] == "[1]"  # where the trainer looks by default
    (root / "vars" / "config.env").write_text("CONFIG_BACKEND=env")
    assert "has another config beside it" in submit(trainer, "vars")["error"]


@pytest.mark.parametrize(
    ("file", "text"), [("A.TOML", "num_processes = 2"), ("A.ENV", "TRAINING_NUM_PROCESSES=2")]
)
def test_a_suffix_in_capitals_gives_the_same_format(trainer, file, text):
    (trainer.work / file).write_text(text)
    job_id = json.loads(trainer.dibs("submit", file, "--format", "json").stdout)["job_id"]
    assert len(trainer.wait(job_id)["allocated_gpus"]) == 2


@pytest.mark.parametrize(
    ("values", "options", "start"),
    [
        ({"max_train_steps": 9000}, {}, None),
        ({"max_train_steps": 9000, "resume_from_checkpoint": ""}, {}, "step 0"),
        ({"--resume_from_checkpoint": False}, {}, "step 0"),
        ({"resume_from_checkpoint": ""}, {"no_preempt": True}, None),
        ({"resume_from_checkpoint": "checkpoint-40"}, {}, "'checkpoint-40'"),
        ({"max_train_steps": 400}, {}, "step 0"),
        ({"checkpointing_steps": 0}, {}, "step 0"),
        ({"checkpointing_steps": 0, "checkpoint_epoch_interval": 1}, {}, None),
        ({"max_train_steps": 400, "checkpointing_rolling_steps": "50"}, {}, None),
    ],
)
def test_a_config_that_an_eviction_would_set_back_is_told_so(shared, values, options, start):
    files = {"config.json": json.dumps(values)}
    warnings = submit(shared, "c", config_files=files, dry_run=True, **options)["warnings"]
    said = [warning.partition(";")[0] for warning in warnings]
    assert said == ([f"if it is evicted, it starts again from {start}"] if start else [])


def test_later_edits_do_not_reach_a_waiting_job(lab):
    values = {
        "command": REPORTING,
        "data_backend_config": "config/run/data.json",
        "lycoris_config": "lycoris.json",
    }
    files = {"data_json": "[1]", "lycoris_json": "{}", "config_env": "A=1\nB=${A}2\n"}
    folder = lab.write_config("run", values, **files)
    lab.gated(gpus=4)
    reply = submit(lab, "run")
    for file in folder.iterdir():
        file.write_text("edited")
    lab.kill()
    lab.start().open_gate()
    report = report_of(lab, reply)
    for key, text in {"data_backend_config": "[1]", "lycoris_config": "{}"}.items():
        snapshot, name = os.path.split(report["config"][key])
        assert (snapshot, report["files"][name]) == (report["env"]["DIBS_SNAPSHOT_DIR"], text)
    assert report["files"]["config.env"] == files["config_env"]
    assert report["env"]["B"] == "12"


def test_a_config_waits_for_its_own_indices_unless_any_gpu_will_do(roomy):
    roomy.write_config("pinned", {"command": REPORTING, "accelerate_visible_devices": [0]})
    few = {"command": REPORTING, "num_processes": 2, "accelerate_visible_devices": "0"}
    roomy.write_config("few", few)
    roomy.gated(devices=[0])
    assert "--any-gpu" in submit(roomy, "pinned")["waiting"]["remedy"]
    moved = report_of(roomy, submit(roomy, "pinned", any_gpu=True))
    assert (moved["env"]["CUDA_VISIBLE_DEVICES"], moved["config"]) == ("1", {})
    assert report_of(roomy, submit(roomy, "few"))["env"]["CUDA_VISIBLE_DEVICES"] == "1,2"
    assert "ignored" in roomy.post("/api/configs/few/validate")["warnings"][0]


def test_a_retry_uses_the_launcher_as_it_is_now(lab):
    lab.write_config("c", {})
    lab.limits(launcher="no-such-launcher {dir}", config_cwd=str(lab.work))
    failed = lab.wait(submit(lab, "c")["job_id"])
    lab.limits(launcher="sh -c 'echo {gpus} {other} $PWD'")
    retried = lab.json("retry", failed["job_id"], "--gpus", "3")
    assert lab.output(retried["job_id"]) == f"3 {{other}} {lab.work}\n"


@pytest.mark.parametrize("word", ["mine", "config/mine", "./config/mine/config.json", "flat"])
def test_the_command_line_sends_a_config_that_it_finds_itself(shared, tmp_path, word):
    values = {"command": [*REPORTING, "{gpus}"], "data_backend_config": "config/data.json"}
    shared.write_config("mine", values, tmp_path / "config")
    (tmp_path / "config" / "flat.json").write_text(json.dumps(values), encoding="utf-16")
    (tmp_path / "config" / "data.json").write_text("[2]", encoding="utf-8-sig")
    reply = shared.json("jobs", "submit", word, "--any-gpu", cwd=tmp_path, env={"MINE": "1"})
    report = report_of(shared, reply)
    assert (report["cwd"], report["env"]["MINE"], report["argv"]) == (str(tmp_path), "1", ["1"])
    assert report["files"]["data.json"] == "[2]"
    assert shared.job(reply["job_id"])["config_name"] == ("flat" if word == "flat" else "mine")


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("a/config.json", '{\n"x": 1\n"y": 2}', "line 3"),
        ("b.json", "[]", "must hold a JSON object"),
        ("c.json", '{"num_processes": "two"}', "num_processes must hold whole numbers"),
        ("d.json", '{"accelerate_visible_devices": "0,x"}', "accelerate_visible_devices"),
        ("e.json", '{"command": "ls -l"}', "list of strings"),
        ("f.json", "[" * 9999, "64 levels"),
        ("g.json", '{"a": "\\ud800"}', "surrogate"),
        ("h/config.toml", "a = 1\nb = two", "line 2"),
        ("i/config.env", "# nothing", "sets no variable"),
        ("j/config.env", "TRAINING_NUM_PROCESSES=all", "TRAINING_NUM_PROCESSES must hold whole"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_config_is_refused_by_name_with_the_cause(shared, file, text, cause):
    path = shared.home / "config" / file
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    assert cause in submit(shared, file[0])["error"]
    verdict = shared.post(f"/api/configs/{file[0]}/validate")
    assert (verdict["valid"], verdict["is_valid"], cause in verdict["errors"][0]) == (
        False,
        False,
        True,
    )


def test_no_name_leaves_the_root(shared):
    outside = shared.write_config("outside", {"command": ["true"]}, shared.home)
    (shared.home / "config").mkdir(exist_ok=True)
    (shared.home / "config" / "link").symlink_to(outside)
    for name in ("../outside", str(outside), "link"):
        assert "leads out" in submit(shared, name)["error"]
    assert "there is no config" in submit(shared, "absent")["error"]
    shared.get("/api/configs/absent", expect=404)
    sent = submit(shared, "x", config_files={"config.json": "{}", "../x": ""})
    assert "not a plain file name" in sent["error"]
