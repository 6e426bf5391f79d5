"""Commands about queues, limits, plans and replays."""
