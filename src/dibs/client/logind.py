"""Whether a server that is started from here would be killed when its user leaves."""

import glob
import os
import re
from contextlib import suppress

from dibs.home import account_name

_REMEDY = "`dibs server unit` shows how to keep it running"


def logout_warning(root: str = "/") -> str | None:
    cgroups = _read(os.path.join(root, "proc/self/cgroup"))
    if re.search(r"/slurm.*/job_[0-9]+", cgroups):
        return "the server and its jobs will be killed when this Slurm job ends"
    user = account_name()
    if re.search(r"/session-[^/]+\.scope", cgroups) and _logind_kills(root, user):
        return f"logging out will kill the server and its jobs (KillUserProcesses); {_REMEDY}"
    lingers = os.path.exists(os.path.join(root, "var/lib/systemd/linger", user))
    if re.search(r"/user@[0-9]+\.service", cgroups) and not lingers:
        return f"logging out will kill the server and its jobs, as lingering is off; {_REMEDY}"
    return None


def _logind_kills(root: str, user: str) -> bool:
    folders = [os.path.join(root, top, "systemd") for top in ("usr/lib", "run", "etc")]
    drop_ins = [path for folder in folders for path in glob.glob(f"{folder}/logind.conf.d/*.conf")]
    paths = [f"{folder}/logind.conf" for folder in folders] + sorted(drop_ins, key=os.path.basename)
    text = "\n".join(map(_read, paths))
    options = dict(re.findall(r"^[ \t]*(Kill\w+)[ \t]*=[ \t]*(.*?)[ \t]*$", text, re.MULTILINE))
    if user in options.get("KillExcludeUsers", "root").split():
        return False
    if only := options.get("KillOnlyUsers", "").split():
        return user in only
    return options.get("KillUserProcesses", "no").lower() in ("yes", "true", "on", "1")


def _read(path: str) -> str:
    with suppress(OSError), open(path, errors="replace") as file:
        return file.read()
    return ""
