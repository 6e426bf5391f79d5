"""Streams that clients open: who may, what is audited, and where each kind is served."""
