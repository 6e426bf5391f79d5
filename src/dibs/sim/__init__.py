"""Runs the scheduler without a cluster: scenarios, one decision's plan, forecasts and replays."""
