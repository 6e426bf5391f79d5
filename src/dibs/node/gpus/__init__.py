"""Finding a machine's GPUs, and seeing what they are doing. No GPU setting is ever changed."""
