"""Hosts a HyperQueue cluster, which outlives SIGTERM, and submits what each input line asks for."""

import json
import sys

from hyperqueue import Job
from hyperqueue.cluster import LocalCluster, WorkerConfig

client = LocalCluster(sys.argv[1], WorkerConfig(cores=2)).client()
for line in sys.stdin:
    command, count, then = json.loads(line)
    job = Job()
    tasks = [job.program(command, stdout=None, stderr=None) for _ in range(count)]
    job.program(then, stdout=None, stderr=None, deps=tasks)
    client.submit(job)
    print("submitted", flush=True)
