"""What a node tells a job's runner: the program of dibs's own that runs in the command's place.

A runner imports this module as each of its jobs starts, so it imports next to nothing.
"""

from typing import TypedDict

# Holds the `RunnerFacts` as JSON.
FACTS_VARIABLE = "DIBS_RUNNER_FACTS"
# Names a folder that only the job's account can enter, and that goes with the attempt.
FOLDER_VARIABLE = "DIBS_RUNNER_FOLDER"
# Has a descriptor that leads to the job's log alone, if its output goes to a file as well.
LOG_VARIABLE = "DIBS_RUNNER_LOG"
# The attempt's own token, and the `ServerAddress` at which its node reaches the server, as JSON.
TOKEN_VARIABLE, SERVER_VARIABLE = "DIBS_JOB_TOKEN", "DIBS_JOB_SERVER"
# The runner moves those two out of the variables, into this file of its folder, as a JSON list.
ACCESS_FILE = "server.json"
# In its folder too: a link to the copy of the job's script, if it has one.
SCRIPT_LINK = "script"

# A keeper sends this to the runner as a stop begins, and no other signal before the kill. It has
# no name, so it cannot be a job's stop signal or its warning. Linux's last signal is 64.
STOP_NOTICE = 62


class RunnerFacts(TypedDict):
    name: str
    queue: str
    nodes: list[str]  # by rank
    rank: int
    gpus: list[int]  # the indices of this replica's
    cpus: int  # set aside on each node, and at least 1
    warn_signal: str | None
    # With several nodes: where rank 0's runner listens, and what only this attempt's runners know.
    address: str
    port: int
    secret: str


class ServerAddress(TypedDict):
    url: str
    fingerprints: list[str]
    ca_cert: str | None
    plain_http: bool
