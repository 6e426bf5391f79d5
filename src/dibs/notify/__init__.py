"""Delivering a message through apprise, which only the courier's processes ever import."""
