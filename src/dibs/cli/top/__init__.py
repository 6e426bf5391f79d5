"""`top`: fetch a snapshot, lay it out, and keep it on the screen."""
