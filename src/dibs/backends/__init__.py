"""Where attempts run."""

from dibs.backends.protocol import (
    Backend,
    Backends,
    ClusterBackend,
    Files,
    Greeting,
    Provider,
    Workers,
)

__all__ = ["Backend", "Backends", "ClusterBackend", "Files", "Greeting", "Provider", "Workers"]
