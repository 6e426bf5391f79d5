"""Nodes and workers: their status, their administration, and workers that join or are lost."""
