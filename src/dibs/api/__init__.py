"""HTTP, translated to and from use cases. No rules live here."""
