"""Where attempts run."""

from dibs.backends.protocol import Backend, Backends, Files, Provider

__all__ = ["Backend", "Backends", "Files", "Provider"]
