"""A job queue for people who share GPUs. Every name outside `__all__` is internal."""

__version__ = "0.1.0"

__all__ = ["__version__"]
