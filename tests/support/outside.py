"""The cases that are kept beside the checkout, in ../shared."""

import os

import pytest

from tests.support.lab import ROOT

SHARED = ROOT.parent / "shared"


def cases(load):
    """Parameters from those files, or one that is skipped and says why."""
    if SHARED.is_dir():
        found = list(load())
        assert found
        return found
    assert not os.environ.get("CI"), f"{SHARED} is missing"
    return [pytest.param(None, marks=pytest.mark.skip(reason=f"{SHARED} is missing"))]
