"""Every use case. The only writer."""
