"""The questions that only the dashboard asks."""
