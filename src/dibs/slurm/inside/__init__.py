"""All that runs inside an allocation: its runner on each node, `srun` and `salloc`."""
