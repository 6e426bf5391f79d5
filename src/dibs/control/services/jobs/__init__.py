"""Requests that make jobs or change them, and are drafted outside any turn."""
