"""Input, `exec` and ports in Pods, through the API server."""
