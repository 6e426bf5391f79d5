"""What a pending job awaits before the scheduler considers it."""
