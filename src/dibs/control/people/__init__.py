"""Changing users, teams and tokens."""
