"""Every use case of the server, and the only code that writes to the store."""
