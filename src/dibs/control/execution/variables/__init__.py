"""The variables that a launch has for its GPUs, its threads and its runner."""
