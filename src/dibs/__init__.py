"""A job queue for people who share GPUs. Every name outside `__all__` is internal."""

# ruff: noqa: F403, F405

__version__ = "0.2.0"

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
    "__version__",
]

# Every command and every keeper runs this file, so it imports nothing, not even `typing`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from dibs.client.sdk import *
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'dibs' has no attribute {name!r}")
        from dibs.client import sdk

        return getattr(sdk, name)

    def __dir__():
        return sorted({*globals(), *__all__})
