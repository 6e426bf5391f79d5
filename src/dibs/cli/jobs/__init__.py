"""Commands that start, show and change jobs."""
