"""Choosing victims: `candidates` says who may be evicted, and `search` picks among them."""
