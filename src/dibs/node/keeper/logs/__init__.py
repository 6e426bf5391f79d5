"""A keeper's copying of a job's output into its log, and into the files that it asked for."""
