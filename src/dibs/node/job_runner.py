"""Starts a job's runner from this machine's own installation of dibs, wherever that lies."""

import json
import os
import sys
from collections.abc import Sequence

import dibs
from dibs.model.runners import (
    FACTS_VARIABLE,
    FOLDER_VARIABLE,
    LOG_VARIABLE,
    SCRIPT_LINK,
    STOP_NOTICE,
    TOKEN_VARIABLE,
)
from dibs.node.keeper.record import RunnerOrders

# Its arguments: the folders to import from, the module, its own arguments as JSON, and the command.
_BOOT = (
    "import sys,json;_,p,m,a,*c=sys.argv;sys.path+=json.loads(p);"
    "__import__(m,fromlist=['main']).main(json.loads(a),c)"
)


def runner_orders(runner: Sequence[str]) -> RunnerOrders:
    """Returns what a keeper needs to run the module that a job's `runner` names.

    Python is isolated from the job's variables, so that the job's own packages cannot break it.
    """
    installation = os.path.dirname(os.path.dirname(dibs.__file__))
    paths = [installation, *(path for path in sys.path if path.endswith("-packages"))]
    arguments = [json.dumps(list(dict.fromkeys(paths))), runner[0], json.dumps(runner[1:])]
    return {
        "command": [sys.executable, "-I", "-S", "-c", _BOOT, *arguments],
        "installation": installation,
        "folder_variable": FOLDER_VARIABLE,
        "log_variable": LOG_VARIABLE,
        "script_link": SCRIPT_LINK,
        "secret_variables": [FACTS_VARIABLE, TOKEN_VARIABLE],
        "stop_notice": STOP_NOTICE,
    }
