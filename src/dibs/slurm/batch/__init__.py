"""Batch scripts: reading their directives, and submitting or explaining them."""
