"""The client's ends of streams. They are imported on demand, since `websockets` is slow to load."""
