"""Delivers a message through apprise, which only the helper process and its forks import."""
