"""A keeper's copying of a job's output into its log."""
