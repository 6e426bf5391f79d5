"""Where attempts run."""

from dibs.backends.protocol import Backend, Backends, Cluster, Files, Greeting, Provider, Workers

__all__ = ["Backend", "Backends", "Cluster", "Files", "Greeting", "Provider", "Workers"]
