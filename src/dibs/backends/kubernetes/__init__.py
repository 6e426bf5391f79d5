"""Runs attempts as Pods. Only `options` may be imported without the extra `kubernetes`."""
