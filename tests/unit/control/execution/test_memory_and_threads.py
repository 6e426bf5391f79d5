"""What control makes of a job's `--cpus`, and of what its keeper measured."""

import pytest

from dibs.control.execution.variables.threads import thread_variables
from dibs.model.resources import Request, ResourceUse
from tests.support.rig import Rig


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


def threads_of(rig, **options):
    env = rig.backend.launches[job_id := rig.submit(gpus=0, **options)].env
    rig.end(job_id)
    return [env.get(f"{library}_NUM_THREADS") for library in ("OMP", "MKL", "OPENBLAS")]


def test_cpus_set_the_threads_of_each_library_unless_the_submitter_has(rig):
    assert threads_of(rig) == [None] * 3
    assert threads_of(rig, cpus=4) == ["4"] * 3
    assert threads_of(rig, cpus="500m") == ["1"] * 3
    assert threads_of(rig, cpus="2500m") == ["2"] * 3
    assert threads_of(rig, cpus=4, env={"MKL_NUM_THREADS": "2"}) == ["4", "2", "4"]
    assert threads_of(rig, cpus=4, env={"OMP_NUM_THREADS": "2"}) == ["2", None, None]


def test_a_pods_threads_are_divided_between_its_gpus():
    request = Request(gpus=4, resources=(("cpu", 16_000),))
    assert thread_variables(request, {}, in_pod=True)["OMP_NUM_THREADS"] == "4"
    assert thread_variables(request, {}, in_pod=False)["OMP_NUM_THREADS"] == "16"


def test_a_stop_for_memory_is_a_failure_whatever_the_exit_code_and_its_figures_are_stored(rig):
    job_id = rig.submit(retries=1)
    rig.end(job_id, memory_stop="too much", used=ResourceUse(5, 1.5))
    rig.restart()
    rig.end(job_id, exit_code=137, oom_killed=True)
    first, second = rig.job(job_id).attempts
    assert (first.outcome, first.detail) == ("stopped", "too much")
    assert (first.parts[0].used, second.parts[0].used) == (ResourceUse(5, 1.5), None)
    assert second.detail == "it ran out of memory, and the kernel killed it: exit code 137"


def test_a_job_that_outlives_a_kill_by_the_kernel_completes_and_its_story_tells(rig):
    rig.end(job_id := rig.submit(), oom_killed=True)
    with rig.store.read() as reader:
        story = reader.events(rig.job(job_id))
    assert [event.kind for event in story][-2:] == ["out_of_memory", "completed"]
