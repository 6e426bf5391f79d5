"""Changing the tree of queues, from manifests or from a cluster."""
