"""What the API calls. Each service awaits a turn of the control loop, or reads between turns."""
