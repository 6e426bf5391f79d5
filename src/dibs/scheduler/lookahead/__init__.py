"""What lets a caller look past the present decision, and changes none."""
