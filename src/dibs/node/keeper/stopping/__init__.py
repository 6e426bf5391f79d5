"""A keeper's stopping of a job's processes, in an order that lets a trainer save."""
