"""Work at a job's terminal or beside it: `run -i`, `attach` and `exec`."""
