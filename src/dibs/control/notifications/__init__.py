"""Turning a turn's events into messages for the outbox."""
