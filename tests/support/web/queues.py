"""Queues for the dashboard's tests."""

import json

GPU = "nvidia.com/gpu"


def manifest(name, **spec):
    return json.dumps({"kind": "Queue", "metadata": {"name": name}, "spec": spec})


def apply_queue(lab, name, **spec):
    return lab.post("/api/v1/queues", {"manifest": manifest(name, **spec)})
