"""The queries that only the dashboard makes. Each aggregates or filters in the database."""
