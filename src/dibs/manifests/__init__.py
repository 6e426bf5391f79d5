"""Volcano `Queue` manifests, and the YAML or JSON that they come in."""
