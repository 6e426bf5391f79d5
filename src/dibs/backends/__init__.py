"""Where attempts run: this machine, workers, Kubernetes and a cloud, behind one `protocol`."""
