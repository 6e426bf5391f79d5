"""The port that `--port` gives each replica."""

import socket

import pytest

from dibs.control.state import ports
from dibs.model.backend_messages import Ending
from dibs.model.errors import Invalid
from dibs.node.monitor import is_port_free
from tests.support.ports import spare_port
from tests.support.rig import Rig


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path, gpus="a100:4", cpu_job_max_concurrent=None)


def launch_of(rig, command=("true",), **options):
    _, (job,) = rig.sweep(command=command, **options)
    return rig.backend.launches[job]


def test_the_port_is_in_the_command_and_the_variables_only_of_a_job_that_asks(rig):
    command = ("serve", "--port={port}", "{{port}}", "${port}", "{other}")
    launch = launch_of(rig, command, port=True, env={"URL": "h:{port}"})
    port = str(launch.port)
    assert launch.command == ("serve", f"--port={port}", "{port}", "${port}", "{other}")
    assert (launch.env["DIBS_JOB_PORT"], launch.env["URL"]) == (port, f"h:{port}")
    inner = launch_of(rig, command, inherited_env=launch.env | {"URL": ""}, env={"URL": "{port}"})
    assert (inner.command, inner.env["URL"], inner.port) == (command, "{port}", None)
    assert "DIBS_JOB_PORT" not in inner.env


@pytest.mark.parametrize("options", [{}, {"port": True}, {"sweep": {"port": [1, 2]}}])
def test_a_port_that_nothing_fills_in_earns_a_remark(rig, options):
    draft = rig.drafts(command=["serve", "{port}"], **options)[0]
    assert any("only --port" in each for each in draft.warnings) == (not options)


def test_a_port_is_not_one_in_use_nor_another_jobs_even_after_a_restart(rig, monkeypatch):
    monkeypatch.setattr(ports, "JOB_PORTS", range(20000, 20007))
    monkeypatch.setattr(rig.backend, "busy_ports", lambda: frozenset({20002}))
    _, jobs = rig.sweep(command=("serve", "{index}", "{port}"), array="0-3", port=True)
    given = [int(rig.backend.launches[job].command[2]) for job in jobs]
    rig.restart()
    two_gpus = launch_of(rig, gpus=2, port=True)
    given += [two_gpus.port, int(two_gpus.env["PET_MASTER_PORT"])]
    assert sorted(given) == [20000, 20001, 20003, 20004, 20005, 20006]


def test_each_attempt_gets_a_port_and_a_withdrawn_launch_tries_another(rig):
    job, given = rig.submit(port=True, retries=1), []
    for ending in (Ending.UNSTARTED, Ending.UNSTARTED, Ending.EXITED, Ending.EXITED):
        given.append(rig.backend.launches[job].port)
        assert given[-1] == rig.job(job).attempts[-1].parts[0].job_port
        rig.end(job, ending, exit_code=1)
        rig.wait(60)
    assert len(set(given[:3])) > 1


def test_a_sweep_may_have_its_own_port_but_not_both(rig):
    options = {"command": ["serve", "{port}"], "sweep": {"port": [1, 2]}}
    assert [each.spec.command[1] for each in rig.drafts(**options)] == ["1", "2"]
    with pytest.raises(Invalid, match="taken by --port"):
        rig.drafts(**options, port=True)


@pytest.mark.parametrize(
    ("family", "address"), [(socket.AF_INET, "127.0.0.9"), (socket.AF_INET6, "::1")]
)
def test_a_node_finds_a_port_taken_at_any_address_even_before_it_listens(family, address):
    with socket.socket(family) as other:
        port = spare_port()
        assert is_port_free(port)
        other.bind((address, port))
        assert not is_port_free(port)
