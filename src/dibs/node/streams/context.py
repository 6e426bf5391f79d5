"""What a stream's handler is given of its node."""

from typing import NamedTuple

from dibs.home import Home
from dibs.node.job_files import JobFiles
from dibs.node.runner import Runner


class NodeContext(NamedTuple):
    home: Home
    installation: str
    files: JobFiles
    runner: Runner
