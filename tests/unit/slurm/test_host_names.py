"""What `SLURM_JOB_NODELIST` calls a node."""

import pytest

from dibs.slurm.inside.host_names import name_among_others


@pytest.mark.parametrize(
    ("address", "answers", "name"),
    [
        ("10.0.0.2", [["10.0.0.2"]], "gpu2"),
        ("10.0.0.2", [["192.168.0.2"]], "gpu2"),  # another of its own addresses
        ("10.0.0.2", [["10.0.0.2"], []], "10.0.0.2"),
        ("10.0.0.2", [["10.0.0.9"]], "10.0.0.2"),
        ("10.0.0.2", [["127.0.1.1"]], "10.0.0.2"),
        ("127.0.0.1", [["127.0.1.1"]], "gpu2"),
        ("127.0.0.1", [[]], "127.0.0.2"),
        ("10.0.0.2", [["0.0.0.0"]], "10.0.0.2"),  # as a name server that blocks names answers
        ("127.0.0.1", [["0.0.0.0"]], "gpu2"),
        ("127.lab.example", [[]], "127.lab.example"),
    ],
)
def test_a_node_keeps_its_name_only_if_that_leads_to_it(address, answers, name):
    assert name_among_others("gpu2", 1, address, ["127.0.1.1", "192.168.0.2"], answers) == name
