"""What the dashboard's routes share."""

PREFIX = "/api/v1/dashboard"
TAG = "dashboard (internal)"
