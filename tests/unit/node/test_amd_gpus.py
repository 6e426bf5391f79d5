"""AMD cards, through a stand-in for amd-smi that prints what its releases print."""

import json
import os
import subprocess

import pytest

from dibs.node.gpus import amd
from dibs.node.gpus.amd import AmdGpus
from dibs.node.gpus.survey import Survey
from dibs.node.keeper.record import HANDLE_VARIABLE

MIB, ME = 2**20, os.getpid()


def rocm_6_0(cards):
    """Bare numbers, no `process_list`, and no list around a lone process or a lone card."""

    def processes(found):
        entries = [
            {"process_info": {"pid": pid, "memory_usage": {"gtt_mem": 2 * MIB, "vram_mem": vram}}}
            for pid, vram in found.items()
        ] or [{"process_info": "Not Found"}]
        return entries[0] if len(entries) == 1 else {"values": entries}

    answers = {
        "list": [{"bdf": f"0000:0{n}:00.0", "uuid": f"{ME}-{n}"} for n in range(len(cards))],
        "static": [{"asic": {"market_name": "MI300X"}, "vram": {"vram_size_mb": 196592}}]
        * len(cards),
        "process": [processes(found) for _, found in cards],
        "metric": [
            {"usage": {"gfx_activity": 93}, "mem_usage": {"used_vram": used // MIB}}
            for used, _ in cards
        ],
    }
    numbered = {name: _numbered(rows) for name, rows in answers.items()}
    return {name: rows[0] if len(cards) == 1 else rows for name, rows in numbered.items()}


def rocm_7(cards):
    def entry(pid, vram):
        memory = {"vram_mem": {"value": vram, "unit": "B"}}
        return {"process_info": {"pid": pid, "memory_usage": memory}}

    nobody = [{"process_info": "No running processes detected"}]
    size = {"value": 196592, "unit": "MB"}
    static = [{"asic": {"market_name": "MI300X"}, "vram": {"size": size}}] * len(cards)
    metrics = [
        {
            "usage": {"gfx_activity": {"value": 93, "unit": "%"}},
            "mem_usage": {"used_vram": {"value": used // MIB, "unit": "MB"}},
        }
        for used, _ in cards
    ]
    listed = [
        {"bdf": f"0000:0{n}:00.0", "uuid": f"{ME}-{n}", "node_id": n + 2} for n in range(len(cards))
    ]
    lists = [{"process_list": [entry(*p) for p in found.items()] or nobody} for _, found in cards]
    return {
        "list": _numbered(listed),
        "static": {"gpu_data": _numbered(static)},
        "process": _numbered(lists),
        "metric": {"gpu_data": _numbered(metrics)},
    }


def _numbered(rows):
    return [{"gpu": n, **row} for n, row in enumerate(rows)]


@pytest.fixture
def survey(tmp_path, monkeypatch):
    """Surveys a machine whose amd-smi gives these answers."""
    program = tmp_path / "amd-smi"
    program.write_text(f'#!/bin/sh\ncat "{tmp_path}/$1.json"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(amd, "KFD_PROCESSES", str(tmp_path / "kfd"))

    def take(answers):
        for command, answer in answers.items():
            (tmp_path / f"{command}.json").write_text(json.dumps(answer))
        return Survey([AmdGpus()], {}).take()

    return take


def outsiders(readings):
    return [reading[0].outsider and reading[0].outsider.split(" (")[0] for reading in readings]


releases = pytest.mark.parametrize("release", [rocm_6_0, rocm_7])
FREE, BUSY = (283 * MIB, {}), (900 * MIB, {ME: 600 * MIB})
CROWDED = (900 * MIB, {ME: 300 * MIB, os.getppid(): 300 * MIB})


@releases
@pytest.mark.parametrize("cards", [[FREE], [BUSY], [CROWDED], [BUSY, FREE, CROWDED]])
def test_cards_and_their_processes_are_read(survey, release, cards):
    readings = survey(release(cards))
    assert outsiders(readings) == [f"process {ME}" if found else None for _, found in cards]
    device, sample, *_ = readings[0]
    assert (device.name, device.vendor, device.memory) == ("MI300X", "amd.com", 196592 * MIB)
    assert (sample.utilization_percent, sample.memory_used) == (93, cards[0][0])


def test_cards_are_numbered_by_bus_and_granted_by_the_kernels_order(survey):
    answers = rocm_7([FREE, FREE])
    answers["list"][0]["bdf"] = "0000:83:00.0"
    devices = [reading[0] for reading in survey(answers)]
    assert [(d.index, d.uuid, d.visible_as) for d in devices] == [
        (0, f"{ME}-1", "1"),
        (1, f"{ME}-0", "0"),
    ]


@releases
def test_a_process_that_is_listed_under_every_card_takes_only_its_own(survey, release):
    elsewhere = [(283 * MIB, {ME: vram}) for vram in (0, 48_000, 600 * MIB)]
    assert outsiders(survey(release([BUSY, *elsewhere]))) == [f"process {ME}", None, None, None]


@releases
def test_the_processes_of_a_job_take_no_card_by_being_listed(survey, release):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={HANDLE_VARIABLE: "a-handle"}) as job:
        listed = (900 * MIB, {job.pid: 600 * MIB})
        assert outsiders(survey(release([listed, listed]))) == [None, None]


def test_a_desktop_leaves_its_card_free_and_unseen_memory_does_not(survey, tmp_path):
    (tmp_path / "kfd" / str(ME)).mkdir(parents=True)
    desktop, hidden = (900 * MIB, {os.getppid(): 600 * MIB}), (100 * 2**30, {})
    assert outsiders(survey(rocm_7([BUSY, desktop, hidden]))) == [
        f"process {ME}",
        None,
        "an unseen process that holds 100Gi",
    ]


def test_a_broken_amd_smi_is_a_note_and_not_an_error(survey):
    assert survey({}) == []
    assert AmdGpus().discover().note.startswith("amd-smi failed: cat:")


@pytest.mark.parametrize("form", ["links", "link_type", None])
def test_xgmi_links_and_numa_nodes_are_read_where_they_are_told(
    survey, tmp_path, monkeypatch, form
):
    kinds = [["SELF", "PCIE", "XGMI"], ["PCIE", "SELF", "PCIE"], ["XGMI", "PCIE", "SELF"]]
    rows = {
        "links": [[{"gpu": n, "link_type": kind} for n, kind in enumerate(row)] for row in kinds],
        "link_type": [{f"gpu_{n}": kind for n, kind in enumerate(row)} for row in kinds],
    }
    told = {"topology": _numbered({form: row} for row in rows[form])} if form else {}
    monkeypatch.setattr(amd, "PCI_DEVICES", str(tmp_path))
    for bus, node in enumerate(["1\n", "-1\n"]):
        (folder := tmp_path / f"0000:0{bus}:00.0").mkdir()
        (folder / "numa_node").write_text(node)
    devices = [reading.device for reading in survey(rocm_7([FREE] * 3) | told)]
    assert [d.linked for d in devices] == ([(f"{ME}-2",), (), (f"{ME}-0",)] if form else [()] * 3)
    assert [d.numa_node for d in devices] == [1, None, None]
