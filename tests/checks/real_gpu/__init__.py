"""The parts of the script `real-gpu`."""
