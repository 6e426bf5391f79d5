"""The tree of queues: what each uses, deserves and must leave to others."""
