"""`top`: fetch the data, lay it out, and keep it on the screen."""
