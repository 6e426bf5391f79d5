"""The folders in which jobs with a snapshot run on this machine."""
