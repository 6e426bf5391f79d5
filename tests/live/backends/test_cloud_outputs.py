"""The files that a prediction returns are fetched, kept with its job, and erased with it."""

import os
from contextlib import closing

import pytest

from tests.support.fakes.replicate import TOKEN, Replicate, the_prediction
from tests.support.lab import eventually

WEIGHTS = os.urandom(3 * 2**20)


def kept(lab):
    return sorted(path.name for path in (lab.home / "logs").glob("*.outputs/*"))


def test_output_files_reach_their_owner_and_go_with_the_job(cloudy, replicate):
    ada, bob = cloudy.add_user("ada"), cloudy.add_user("bob")
    job = ada.in_cloud()["job_id"]
    files = [("output.zip", WEIGHTS), ("output.zip", b"second"), ("..%2F..%2F.a%20b", b"third")]
    urls = [replicate.deliver(name, content) for name, content in files]
    faults = [replicate.inject("download", answer) for answer in ("cut", 503)]
    faults[0].released.set()
    replicate.advance(the_prediction(replicate), "succeeded", output={"a": urls[0], "b": urls[1:]})
    ended = ada.wait(job)
    names = ["output.zip", "2-output.zip", "a_b"]
    assert (ended["status"], ended["output_files"], kept(cloudy)) == (
        "completed",
        names,
        sorted(names),
    )
    assert replicate.count("download") == 5

    replicate.files.clear()
    assert f"dibs fetch {job}" in ada.dibs("show", job).stdout
    fetched = ada.dibs("fetch", job, "--to", "here")
    assert fetched.stdout.split() == [f"here/{name}" for name in names]
    copies = [(cloudy.work / "here" / name).read_bytes() for name in names]
    assert copies == [content for _, content in files]
    assert "already exists" in ada.dibs("fetch", job, "--to", "here", code=None).stderr
    assert "no output file 'out.zip'" in ada.dibs("fetch", job, "out.zip", code=1).stderr
    assert bob.http.get(f"/api/v1/jobs/{job}/outputs/output.zip").status_code == 403
    assert bob.get("/api/v1/jobs")["jobs"][0]["output_files"] == []
    assert ada.http.get(f"/api/v1/jobs/{job}/outputs/..%2F..%2Fdibs.db").status_code == 404

    ada.dibs("delete", job)
    eventually(lambda: not list((cloudy.home / "logs").glob(f"{job}*")), "its files to be erased")


def test_a_download_goes_on_after_a_kill_though_replicate_no_longer_names_it(cloudy, replicate):
    job, prediction = cloudy.in_cloud()["job_id"], the_prediction(replicate)
    replicate.inject("download", "hold").released.set()
    cut = replicate.inject("download", "cut")
    urls = [replicate.deliver("first", b"1"), replicate.deliver("second", WEIGHTS)]
    replicate.advance(prediction, "succeeded", output=urls)
    eventually(lambda: kept(cloudy) == [".partial", "first"])
    assert (cloudy.status(job), cloudy.job(job)["output_files"]) == ("running", ["first"])
    cloudy.kill()
    cut.released.set()
    prediction.update(output=None, data_removed=True)
    assert cloudy.restart().wait(job)["status"] == "completed"
    assert cloudy.http.get(f"/api/v1/jobs/{job}/outputs/second").content == WEIGHTS
    assert (kept(cloudy), replicate.count("download")) == (["first", "second"], 3)


@pytest.mark.parametrize("trouble", ["gone", "too large"])
def test_an_output_that_cannot_be_kept_fails_the_job_and_is_not_paid_for_again(
    cloudy, replicate, trouble
):
    job = cloudy.in_cloud(retries=1)["job_id"]
    if trouble == "gone":
        replicate.inject("download", 404)
    else:
        for _ in range(10):
            replicate.inject("download", 200, headers={"content-length": 2**60})
    url = replicate.deliver("output.zip", WEIGHTS)
    replicate.advance(the_prediction(replicate), "succeeded", seconds=100, output=url)
    if trouble == "gone":
        assert "output.zip could not be fetched" in cloudy.wait(job)["error_message"]
    else:
        eventually(lambda: b"has no room" in cloudy.log(job))
        cloudy.cancel(job)
    ended = cloudy.wait(job)
    assert ended["status"] == ("failed" if trouble == "gone" else "cancelled")
    assert (ended["cost_usd"], replicate.count("create"), kept(cloudy)) == (0.1525, 1, [])


def test_only_replicates_files_are_fetched_and_the_token_goes_nowhere_else(cloudy, replicate):
    job = cloudy.in_cloud()["job_id"]
    with closing(Replicate(open_files=True)) as other:
        replicate.inject("download", 302, headers={"location": other.deliver("moved", b"moved")})
        urls = [
            replicate.deliver("redirected", b""),
            other.deliver("beside", b"beside"),
            other.deliver("another-host", b"").replace("127.0.0.1", "localhost"),
            f"{replicate.url}/v1/predictions",
            f"{replicate.url}/v1/files/..%2Fpredictions",
        ]
        replicate.advance(the_prediction(replicate), "succeeded", output=[*urls, "Done. In /src"])
        ended = cloudy.wait(job)
        assert (other.count("download"), other.tokens_seen) == (2, {None})
    assert (ended["outputs"], ended["output_files"]) == (urls, ["redirected", "beside"])
    assert cloudy.http.get(f"/api/v1/jobs/{job}/outputs/redirected").content == b"moved"
    assert (replicate.count("list"), replicate.tokens_seen) == (0, {f"Bearer {TOKEN}"})
