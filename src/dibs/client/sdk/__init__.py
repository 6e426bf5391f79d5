"""The Python SDK. `dibs` hands out these names, and loads them when one is first used."""

from dibs.client.sdk.client import Client
from dibs.client.sdk.group import FailureCause, Group
from dibs.client.sdk.handle import JobFailed, WaitTimeout
from dibs.client.sdk.job import Job, Why
from dibs.client.sdk.options import SubmitOptions
from dibs.model.errors import (
    DibsError,
    Forbidden,
    Invalid,
    NotFound,
    Rejected,
    Unauthenticated,
    Unavailable,
    WrongState,
)
from dibs.model.states import Status

__all__ = [
    "Client",
    "DibsError",
    "FailureCause",
    "Forbidden",
    "Group",
    "Invalid",
    "Job",
    "JobFailed",
    "NotFound",
    "Rejected",
    "Status",
    "SubmitOptions",
    "Unauthenticated",
    "Unavailable",
    "WaitTimeout",
    "Why",
    "WrongState",
]
