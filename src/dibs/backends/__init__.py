"""Where attempts run."""

from dibs.backends.protocol import Backend, Files

__all__ = ["Backend", "Files"]
