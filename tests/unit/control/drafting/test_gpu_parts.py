"""What the options for a part of a GPU ask for, and what they refuse."""

import pytest

from dibs.control.drafting.resources import apply_request
from dibs.control.drafting.spec import Context, draft_submission
from dibs.model.errors import Invalid
from dibs.model.resources import NVIDIA, Request
from dibs.model.settings import Settings
from dibs.model.submission import JobOptions, Submission
from tests.support.rig import CLOUD_FILES

GB = 10**9


def requested(*steps):
    """The request after a submission's options, and then those of each edit."""
    request = Request()
    for options in steps:
        request = apply_request(request, JobOptions(**options))
    return request


def drafted(**options):
    context = Context(Settings(default_image="trainer"), "/configs", has_cluster=True)
    return draft_submission(Submission(**options), context)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"gpus": "0.25"}, Request(1, gpu_fraction=250)),
        ({"gpus": 0.25}, Request(1, gpu_fraction=250)),
        ({"gpus": ".5"}, Request(1, gpu_fraction=500)),
        ({"gpus": "A100:0.5"}, Request(1, gpu_model="a100", gpu_fraction=500)),
        ({"gpus": 2 / 3}, Request(1, gpu_fraction=666)),
        ({"gpus": 0.7 - 0.4}, Request(1, gpu_fraction=300)),
        ({"gpus": "0.9999"}, Request(1, gpu_fraction=999)),
        ({"gpus": 1e-3}, Request(1, gpu_fraction=1)),
        ({"gpus": "2.0"}, Request(2)),
        ({"gpus": 1.0}, Request(1)),
        ({"gpus": 0.0}, Request()),
        ({"resource": ["nvidia.com/gpu=250m"]}, Request(1, NVIDIA, gpu_fraction=250)),
        ({"resources": {"nvidia.com/gpu": "2000m"}}, Request(2, NVIDIA)),
        ({"gpu_share": "5GB"}, Request(1, gpu_share=5 * GB)),
        ({"gpus": "a100:1", "gpu_share": 5 * GB}, Request(1, None, "a100", gpu_share=5 * GB)),
        ({"gpus": 0.5, "devices": [3]}, Request(1, gpu_fraction=500, devices=(3,))),
        ({"gpu_share": "5GB", "devices": "3"}, Request(1, gpu_share=5 * GB, devices=(3,))),
        ({"gpu_share": "5GB", "gpu_memory": "40GB"}, Request(1, None, None, 40 * GB, None, 5 * GB)),
    ],
)
def test_the_options_ask_for_a_part_or_for_whole_cards(options, expected):
    assert requested(options) == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"gpus": 1.5}, "gpus: '1.5' is more than one GPU, and so must be whole; ask for 1 or 2"),
        ({"gpus": "a100:1.0004"}, "must be whole"),
        ({"resource": ["nvidia.com/gpu=1500m"]}, "must be whole"),
        ({"gpus": 0.0001}, "less than 0.001"),
        ({"gpus": "1e-999"}, "less than 0.001"),
        ({"gpus": -0.5}, "is negative"),
        ({"gpus": "1e999"}, "is too large"),
        ({"gpus": "nan"}, "'nan' is not a count like 2, or a part of one GPU like 0.25"),
        ({"gpus": "1/2"}, "is not a count"),
        ({"gpus": "0,5"}, "is not a count"),
        ({"gpus": ":0.5"}, "is not a model and count"),
        ({"gpus": "5GB"}, "is a size; --gpu-share"),
        ({"gpu_share": "5"}, "gpu_share: '5' is in bytes; add a unit"),
        ({"gpu_share": "0.5"}, "fraction of a card with --gpus"),
        ({"gpu_share": "0GB"}, "more than 0"),
        ({"gpu_share": "-5GB"}, "is negative"),
        ({"gpu_share": "5GB", "gpus": 2}, "a part of one GPU, but the job asks for 2"),
        ({"gpu_share": "5GB", "gpus": 0}, "a part of one GPU, but the job asks for 0"),
        ({"gpu_share": "5GB", "resource": ["nvidia.com/gpu=2"]}, "the job asks for 2"),
        ({"gpu_share": "5GB", "gpus": 0.5}, "state only one of the two"),
        ({"gpu_share": "5GB", "devices": [0, 1]}, "names 2 GPUs, but the job asks for a part"),
        ({"gpus": 0.5, "devices": [0, 1]}, "names 2 GPUs, but the job asks for a part"),
    ],
)
def test_a_bad_part_is_refused_with_its_cause(options, cause):
    with pytest.raises(Invalid, match=cause):
        requested(options)


_FORMS = [{"gpus": 0}, {"gpus": 1}, {"gpus": 2}, {"gpus": 0.25}, {"gpu_share": "5GB"}]


@pytest.mark.parametrize("first", _FORMS)
def test_an_edit_leaves_nothing_of_the_amount_that_it_replaces(first):
    for then in (*_FORMS, {"resource": ["nvidia.com/gpu=1"]}):
        assert requested(first, then) == requested(then)


def test_an_edit_of_something_else_keeps_the_part_and_a_share_keeps_the_model():
    assert requested({"gpus": 0.5}, {"devices": [2]}, {"cpus": 1}).gpu_fraction == 500
    share = requested({"gpus": "a100:2", "devices": [4, 5]}, {"gpu_share": "5GB"})
    assert share == Request(1, gpu_model="a100", gpu_share=5 * GB, devices=(4,))


@pytest.mark.parametrize("part", [{"gpus": 0.5}, {"gpu_share": "5GB"}])
def test_a_back_end_that_cannot_share_a_card_says_so(part):
    for where in ({"image": "trainer"}, {"target": "kubernetes"}):
        with pytest.raises(Invalid, match="a Pod cannot have a part of a GPU"):
            drafted(command=["true"], **where, **part)
    with pytest.raises(Invalid, match="a cloud job cannot have a part of a GPU"):
        drafted(config_name="c", config_files=CLOUD_FILES, target="cloud", **part)
