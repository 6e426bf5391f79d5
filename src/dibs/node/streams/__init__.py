"""The ends of streams on a node: a handler for each kind, and the plumbing that they share."""
