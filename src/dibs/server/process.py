"""What a server and a worker both do as they start."""

import resource


def raise_file_limit() -> None:
    """Only once the keepers' parent runs, so that jobs get the limit as it was."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
