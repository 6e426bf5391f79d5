"""Commands about servers, workers and nodes."""
