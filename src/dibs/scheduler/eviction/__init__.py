"""Choosing victims: `candidates` says who may be evicted, and `victim_search` picks among them."""
