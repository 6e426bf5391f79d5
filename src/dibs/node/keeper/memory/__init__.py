"""Measures what an attempt uses, and keeps its memory from harming other jobs."""
