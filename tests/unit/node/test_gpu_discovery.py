import os
import shutil
import subprocess

import psutil
import pynvml
import pytest

from dibs.model.errors import Invalid
from dibs.model.resources import Request
from dibs.model.units import parse_size
from dibs.node.gpus import owners
from dibs.node.gpus.nvidia import NvidiaGpus
from dibs.node.gpus.simulated import SimulatedGpus
from dibs.node.gpus.survey import Survey
from tests.support.fakes.nvml import MIB, FakeNvml, card, mig_slice

ME = os.getpid()


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    fake = FakeNvml(tmp_path / "nvml.json")
    fake.install(monkeypatch.setattr)
    return fake


def found(survey=None, **environ):
    return [device for device, *_ in (survey or Survey([NvidiaGpus()], environ)).take()]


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


@pytest.mark.parametrize(
    ("state", "outsider"),
    [
        ({"used": 79_000 * MIB}, "an unseen process that holds 77.1Gi"),
        ({"used": 9000 * MIB, "graphics_pids": [[ME, 300 * MIB]]}, "an unseen process"),
        ({"used": 60_000 * MIB, "graphics_pids": [[ME, 60_000 * MIB]]}, "process "),
        ({"reserved": 5000 * MIB}, None),
        ({"used": 600 * MIB, "memory": 4096 * MIB}, None),
        ({"used": 1500 * MIB, "graphics_pids": [ME]}, None),
        ({"used": 3500 * MIB, "memory": 24_564 * MIB, "graphics_pids": [[ME, 3000 * MIB]]}, None),
    ],
)
def test_memory_in_use_takes_a_card_unless_it_is_the_drivers_or_a_desktops(nvml, state, outsider):
    nvml.set(card(**state))
    (device,) = found()
    assert device.outsider.startswith(outsider) if outsider else device.usable


def test_the_memory_of_a_process_that_is_to_be_ignored_does_not_count(nvml):
    survey = Survey([NvidiaGpus()], {}, [psutil.Process().name()])
    nvml.set(card(pids=[[ME, 9000 * MIB]], used=9000 * MIB))
    assert found(survey)[0].usable
    nvml.set(card(pids=[[ME, 9000 * MIB]], used=70_000 * MIB))
    assert not found(survey)[0].usable
    assert found(Survey([NvidiaGpus()], {}, [psutil.Process().name(), "unknown"]))[0].usable


def test_memory_takes_a_slice_unless_it_could_be_a_neighbours(nvml):
    sharing = mig_slice(used=4000 * MIB) | {"name": "NVIDIA A100-SXM4-40GB MIG 1c.3g.20gb"}
    nvml.set(card(slices=[mig_slice(used=4000 * MIB), sharing]))
    assert [device.usable for device in found()] == [False, True]


def test_of_an_mps_server_only_the_clients_count(nvml, tmp_path):
    (program := tmp_path / "nvidia-cuda-mps-server").symlink_to(shutil.which("cat"))
    with subprocess.Popen([program], stdin=subprocess.PIPE) as server:
        idle = {"pids": [[server.pid, 30 * MIB]], "used": 30 * MIB}
        # Before Volta, the driver lists no clients, and gives their memory to the server.
        old = {"pids": [[server.pid, 9000 * MIB]], "used": 9000 * MIB}
        nvml.set(card(bus=1, **idle), card(bus=2, mps_pids=[ME], **idle), card(bus=3, **old))
        devices = found()
    assert [device.usable for device in devices] == [True, False, False]
    assert devices[1].outsider.startswith(f"process {ME} ")


def test_between_surveys_only_the_cards_in_use_are_open(nvml):
    cards = [card(bus=1), card(bus=2), card(bus=3, slices=[mig_slice()])]
    nvml.set(*cards)
    survey = Survey([NvidiaGpus()], {})
    survey.take()
    assert nvml.open_cards == []
    survey.take([cards[1]["uuid"], cards[2]["slices"][0]["uuid"]])
    assert nvml.open_cards == [1, 2]
    nvml.set(cards[0] | {"slices": [mig_slice()]}, *cards[1:])
    assert [device.mig for device in found(survey)] == [True, False, True]
    assert nvml.open_cards == []


@pytest.mark.parametrize("neighbours", [0, 1])
@pytest.mark.parametrize(
    ("xids", "heard"),
    [
        ([13, 31, 43, 45, 63, 68, 94, 109], None),
        ([13, 48, 45], "Xid 48"),
        ([79], "Xid 79"),
        ([119], "Xid 119"),
    ],
)
def test_a_hardware_xid_is_kept_and_a_programs_own_is_not(nvml, neighbours, xids, heard):
    used, others = card(bus=1), [card(bus=2)] * neighbours
    nvml.set(used, *others)
    survey = Survey([NvidiaGpus()], {})
    survey.take([used["uuid"]])
    survey.take([used["uuid"]])
    nvml.set(used | {"xids": xids}, *others)
    for _ in range(2):
        said = [device.xid and device.xid.partition(" (")[0] for device in found(survey)]
        assert said == [heard, *[None] * neighbours]
    assert nvml.open_cards == []


def test_a_card_is_out_while_its_driver_asks_for_a_reset(nvml):
    broken, sound = card(bus=1, slices=[mig_slice(), mig_slice()]), card(bus=2, recovery_action=0)
    nvml.set(broken, sound)
    survey = Survey([NvidiaGpus()], {})
    survey.take([broken["slices"][0]["uuid"]])
    nvml.set(broken | {"xids": [95], "recovery_action": 1}, sound)
    first, whole, second = found(survey)
    assert first.fault.startswith("the driver asks for a reset of the card, after Xid 95")
    assert (second.fault, whole.fault) == (first.fault, None)
    nvml.set(broken | {"xids": [95], "recovery_action": 0}, sound)
    assert [(device.fault, device.xid) for device in found(survey)] == [(None, None)] * 3


def test_a_missing_driver_is_no_news_beside_other_cards(nvml):
    nvml.set(driver=False)
    survey = Survey([NvidiaGpus(), SimulatedGpus("mi300x:1")], {})
    assert (len(found(survey)), survey.note) == (1, None)


def test_a_card_that_admits_one_process_cannot_be_shared(nvml):
    nvml.set(card(bus=1), card(bus=2, compute_mode=pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS))
    assert [device.shareable for device in found()] == [True, False]


def test_links_are_read_once_and_again_when_a_card_appears(nvml):
    cards = [
        card(bus=1, nvlink="bridge", switch="a", numa=[0]),
        card(bus=2, switch="a", numa=[0]),
        card(bus=3, nvlink="bridge", numa=[65]),
        card(bus=4, numa=[0, 1]),
    ]
    nvml.set(*cards)
    survey, (first, _, third, _) = Survey([NvidiaGpus()], {}), [c["uuid"] for c in cards]
    expected = [((third,), first, 0), ((), first, 0), ((first,), None, 65), ((), None, None)]
    assert [(d.linked, d.pcie_switch, d.numa_node) for d in found(survey)] == expected
    nvml.set(*(switched := [each | {"nvlink": "nvswitch"} for each in cards]))
    assert [len(device.linked) for device in found(survey)] == [1, 0, 1, 0]
    nvml.set(*switched, card(bus=5))
    assert [len(device.linked) for device in found(survey)] == [3, 3, 3, 3, 0]


def test_a_process_is_its_keepers_unless_the_ids_are_another_namespaces(
    nvml, monkeypatch, tmp_path
):
    def seen(*pids):
        nvml.set(card(mps_pids=list(pids)))
        (reading,) = Survey([NvidiaGpus()], {}).take((), lambda: {ME: "handle"})
        return [process.owner for process in reading.sample.processes]

    (device := tmp_path / "nvidiactl").touch()
    monkeypatch.setattr(owners, "CONTROL_DEVICE", str(device))
    monkeypatch.setattr(owners, "HOST_NAMESPACE", "pid:[0]")
    with (
        device.open() as opened,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=opened) as user,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as namesake,
    ):
        assert seen(user.pid, ME) == ["handle", None]
        assert seen(namesake.pid) == [None]
        assert seen(user.pid, 2**22 + 1) == [None, None]
        monkeypatch.setattr(owners, "HOST_NAMESPACE", os.readlink("/proc/self/ns/pid"))
        assert seen(user.pid, 2**22 + 1) == ["handle", None]
