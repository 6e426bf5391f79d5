"""Drives the scheduler on paper: scenarios, one decision's plan, and the forecast."""
