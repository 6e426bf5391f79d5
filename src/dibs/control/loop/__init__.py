"""One turn of the control loop, and what runs the turns."""
