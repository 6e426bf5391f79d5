import json
import os

import pytest

from dibs.model.errors import Invalid
from dibs.model.resources import Request
from dibs.model.units import parse_size
from dibs.node.gpus.amd import AmdGpus
from dibs.node.gpus.nvidia import NvidiaGpus
from dibs.node.gpus.simulated import SimulatedGpus
from dibs.node.gpus.survey import Survey
from tests.support.fake_nvml import MIB, FakeNvml, card, mig_slice


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    fake = FakeNvml(tmp_path / "nvml.json")
    fake.install(monkeypatch.setattr)
    return fake


def found(survey=None, **environ):
    return [device for device, _ in (survey or Survey([NvidiaGpus()], environ)).take()]


def test_no_driver_means_no_gpus_and_a_note(nvml):
    nvml.set(driver=False)
    survey = Survey([NvidiaGpus()], {})
    assert found(survey) == []
    assert survey.note == "no NVIDIA driver: Driver Not Loaded"


def test_indices_follow_the_bus_and_not_the_order_that_nvml_gives(nvml):
    nvml.set(card("fast", bus=0x81), card("slow", bus=0x3B))
    assert [(d.index, d.visible_as, d.name) for d in found()] == [
        (0, "0", "slow"),
        (1, "1", "fast"),
    ]


def test_a_mig_card_is_its_slices_by_uuid_and_never_itself(nvml):
    slices = [mig_slice(), None, mig_slice(), mig_slice(), mig_slice()]
    nvml.set(card(slices=slices))
    devices = found()
    assert [d.visible_as for d in devices] == [s["uuid"] for s in slices if s]
    assert [(d.index, d.mig, d.fault) for d in devices] == [(n, True, None) for n in range(4)]


def test_a_whole_card_beside_slices_keeps_its_index_and_is_exported_by_uuid(nvml):
    whole = card(bus=2)
    nvml.set(card(bus=1, slices=[mig_slice(), mig_slice()]), whole)
    assert [(d.index, d.mig) for d in found()] == [(0, True), (1, False), (2, True)]
    assert found()[1].visible_as == whole["uuid"]


def test_a_mig_card_without_slices_offers_nothing_and_says_so(nvml):
    nvml.set(card(slices=[]))
    survey = Survey([NvidiaGpus()], {})
    assert found(survey) == []
    assert "MIG is on" in survey.note


@pytest.mark.parametrize(
    ("error", "text"),
    [("GPU_IS_LOST", "GPU is lost"), ("NO_PERMISSION", "Insufficient Permissions")],
)
def test_one_cards_error_takes_out_that_card_alone(nvml, error, text):
    last = card(bus=3)
    nvml.set(card(bus=1), card(bus=2, error=error), last)
    assert [(d.index, d.fault) for d in found()] == [(0, None), (1, text), (2, None)]
    # CUDA would call it 1 now.
    assert found()[2].visible_as == last["uuid"]


def test_a_card_that_falls_off_keeps_its_identity_and_can_return(nvml):
    first, second = card(bus=1), card(bus=2)
    nvml.set(first, second)
    survey = Survey([NvidiaGpus()], {})
    before = found(survey)
    nvml.set(first | {"error": "GPU_IS_LOST"}, second)
    assert [(d.uuid, d.usable) for d in found(survey)] == [
        (first["uuid"], False),
        (second["uuid"], True),
    ]
    nvml.set(first, second)
    assert found(survey) == before


def test_a_card_without_memory_figures_is_usable_but_promises_none(nvml):
    nvml.set(card("NVIDIA GB10", memory=None))
    (device,) = found()
    assert (device.memory, device.usable, device.suits(Request(gpus=1))) == (None, True, True)
    assert not device.suits(Request(gpus=1, gpu_memory=2**30))


@pytest.mark.parametrize(
    ("mebibytes", "asked", "matches"),
    [
        (81559, "80GB", True),
        (81559, "80Gi", True),
        (22731, "24GB", True),
        (81559, "90GB", False),
        (40960, "48GB", False),
    ],
)
def test_a_card_matches_the_memory_on_its_box(nvml, mebibytes, asked, matches):
    nvml.set(card(memory=mebibytes * MIB))
    assert found()[0].suits(Request(gpus=1, gpu_memory=parse_size(asked))) is matches


@pytest.mark.parametrize(
    ("listed", "indices"),
    [("2,0", [0, 2]), ("", []), ("-1", []), ("0,9,1", [0]), ("{1}", [1]), ("{2:.12}, 0", [0, 2])],
)
def test_cuda_visible_devices_narrows_what_is_managed(nvml, listed, indices):
    cards = [card(bus=bus) for bus in range(3)]
    nvml.set(*cards)
    survey = Survey(
        [NvidiaGpus()], {"CUDA_VISIBLE_DEVICES": listed.format(*(c["uuid"] for c in cards))}
    )
    assert [(d.index, d.visible_as) for d in found(survey)] == [(n, str(n)) for n in indices]
    assert f"leaves it {len(indices)} of 3" in survey.note


def test_a_process_on_a_card_is_named_unless_it_is_to_be_ignored(nvml):
    nvml.set(card(pids=[os.getpid()]))
    outsider = found()[0].outsider
    assert outsider.startswith(f"process {os.getpid()} (")
    assert found(Survey([NvidiaGpus()], {}, [outsider.partition("(")[2][:-1]]))[0].usable


def test_simulated_gpus_say_what_they_are():
    devices = SimulatedGpus("a100:1, A100-40GB:1,thing:1").discover().devices
    assert [(d.name, d.memory, d.simulated) for d in devices] == [
        ("A100 (simulated)", 80 * 2**30, True),
        ("A100-40GB (simulated)", 40 * 2**30, True),
        ("THING (simulated)", None, True),
    ]


@pytest.mark.parametrize("declaration", ["a100", "a100:-1", "a100:0", "a100:2,", "a100:9999"])
def test_a_bad_simulation_is_refused(declaration):
    with pytest.raises(Invalid, match="simulate_gpus"):
        SimulatedGpus(declaration)


@pytest.fixture
def amd_smi(tmp_path, monkeypatch):
    program = tmp_path / "amd-smi"
    program.write_text(f'#!/bin/sh\ncat "{tmp_path}/$1.json"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return lambda **answers: [
        (tmp_path / f"{k}.json").write_text(json.dumps(v)) for k, v in answers.items()
    ]


@pytest.mark.parametrize(
    ("wrap", "size"),
    [(lambda rows: {"gpu_data": rows}, {"value": 196592, "unit": "MB"}), (list, "196592 MB")],
)
def test_amd_cards_are_found_in_old_and_new_formats(nvml, amd_smi, wrap, size):
    nvml.set(driver=False)
    facts = {"asic": {"market_name": "AMD Instinct MI300X"}, "vram": {"size": size}}
    amd_smi(
        list=[
            {"gpu": 0, "bdf": "0000:83:00.0", "uuid": f"b-{os.getpid()}", "node_id": 2},
            {"gpu": 1, "bdf": "0000:05:00.0", "uuid": f"a-{os.getpid()}", "node_id": 3},
        ],
        static=wrap([{"gpu": 0, **facts}, {"gpu": 1, **facts}]),
        process=[
            {"gpu": 0, "process_list": [{"process_info": {"pid": os.getpid()}}]},
            {"gpu": 1, "process_list": [{"process_info": "No running processes detected"}]},
        ],
        metric=wrap([{"gpu": 0, "usage": {"gfx_activity": {"value": 93, "unit": "%"}}}]),
    )
    survey = Survey([NvidiaGpus(), AmdGpus()], {})
    (first, _), (second, sample) = survey.take()
    assert (first.uuid[0], first.visible_as, first.vendor, first.usable) == (
        "a",
        "1",
        "amd.com",
        True,
    )
    assert (second.memory, second.usable, sample.utilization_percent) == (196592 * MIB, False, 93)
    assert survey.note is None


def test_a_broken_amd_smi_is_a_note_and_not_an_error(amd_smi):
    assert AmdGpus().discover().note.startswith("amd-smi failed: cat:")
