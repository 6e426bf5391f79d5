"""`sacctmgr` and `sshare`, as far as tools ask them for accounts, of which dibs has none.

Snakemake goes on with any account once both have listed nothing, and stops if either is missing.
"""

import re

from dibs.model.errors import Invalid
from dibs.slurm import console

_CHANGING = "add|archive|clear|create|delete|dump|load|modify|reconfigure|remove|shutdown|update"


def main(words: list[str]) -> int:
    if {"-V", "--version"}.intersection(words):
        print(console.VERSION_LINE)
    elif verb := next((word for word in words if re.fullmatch(_CHANGING, word.lower())), None):
        raise Invalid(f"{verb} is not supported: see `dibs user`, `dibs team` and `dibs queue`")
    else:
        console.say("dibs has no accounts to list; see `dibs team list` and `dibs queue list`")
    return 0
