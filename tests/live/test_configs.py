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


def submit(lab, name, **options):
    return lab.post("/api/queue/submit", {"config_name": name, **options})


def report_of(lab, reply):
    assert reply["success"], reply["error"]
    report = json.loads(lab.output(reply["job_id"]))
    return report | {"config": json.loads(report["files"]["config.json"])}


def test_the_default_launcher_gets_the_snapshot_and_the_gpu_count(lab):
    (lab.work / "simpletuner").write_text(f"#!{sys.executable}\n{REPORT}")
    (lab.work / "simpletuner").chmod(0o755)
    (lab.work / "vars").write_text(f"export PATH=\"{lab.work}:$PATH\"\nTOKEN='a$b' # secret\n")
    lab.limits(config_env_file=str(lab.work / "vars"))
    values = {
        "--num_processes": "2",
        "--accelerate_visible_devices": "3,1",
        "--tracker_run_name": 7,
    }
    lab.write_config("flux", {"_metadata": {"by": "ui"}, "config": values})
    reply = submit(lab, "flux")
    report = report_of(lab, reply)
    folder = report["env"]["DIBS_SNAPSHOT_DIR"]
    assert report["argv"] == ["train", "--env", folder, "accelerate_extra_args=--num_processes=2"]
    assert (report["cwd"], report["config"]) == (str(lab.home), values)
    assert (report["env"]["CUDA_VISIBLE_DEVICES"], report["env"]["TOKEN"]) == ("3,1", "a$b")
    job = lab.job(reply["job_id"])
    assert (job["config_name"], job["metadata"]["run_name"]) == ("flux", "7")
    assert lab.get("/api/configs/flux")["config"]["num_processes"] == "2"


def test_later_edits_do_not_reach_a_waiting_job(lab):
    values = {
        "command": REPORTING,
        "data_backend_config": "config/run/data.json",
        "lycoris_config": "lycoris.json",
    }
    files = {"data_json": "[1]", "lycoris_json": "{}", "config_env": "A=1\nB=${A}2\nC=$(id)\n"}
    folder = lab.write_config("run", values, **files)
    lab.gated(gpus=1)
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
    assert (report["env"]["B"], "C" in report["env"]) == ("12", False)


def test_a_config_waits_for_its_own_indices_unless_any_gpu_will_do(roomy):
    roomy.write_config("pinned", {"command": REPORTING, "accelerate_visible_devices": [0]})
    few = {"command": REPORTING, "num_processes": 2, "accelerate_visible_devices": "0"}
    roomy.write_config("few", few)
    roomy.gated(devices=[0])
    assert "--any-gpu" in submit(roomy, "pinned")["waiting"]["remedy"]
    moved = report_of(roomy, submit(roomy, "pinned", any_gpu=True))
    assert moved["config"]["accelerate_visible_devices"] == [1]
    assert report_of(roomy, submit(roomy, "few"))["config"]["accelerate_visible_devices"] == "1,2"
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
        ("h/config.toml", "", "'h' is TOML"),
        ("i/config.env", "", "'i' is only a .env file"),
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
