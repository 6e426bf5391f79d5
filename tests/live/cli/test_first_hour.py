"""The how-to for a new lab, run as it is written: with real accounts, groups and systemd."""

import json
import os
import re
import sys

import pytest

from tests.live.cli.test_docs import blocks_of
from tests.support.lab import ROOT, eventually
from tests.support.programs.systemd import Systemd, can_run

pytestmark = pytest.mark.sqlite_only

PAGE = "admin/first-hour.md"
# Copies and empty folders stand in for what the page changes. Its install is `test_installing`'s.
BARE_MACHINE = """
cp -a /etc "$1/etc" && mount --bind "$1/etc" /etc
rm -rf /etc/dibs /etc/systemd/system && ln -s "$XDG_CONFIG_HOME/systemd/user" /etc/systemd/system
mount -t tmpfs none /usr/local/bin
mkdir -p "$1/opt/dibs/bin" && ln -s "$2/dibs" "$1/opt/dibs/bin" && mount --bind "$1/opt" /opt
for name in ada bo cy dee; do useradd --no-create-home --no-log-init $name; done
"""
# The test's systemd is an account's own manager.
SYSTEMCTL = 'systemctl() { command systemctl --user "$@"; }\n'


def test_the_page_has_at_most_ten_commands():
    script = "".join(blocks_of(PAGE)).replace("\\\n", "")
    assert len(re.findall(r"\n|&&|\|\|?|;", script)) <= 10


def test_the_page_makes_a_lab_whose_teams_get_their_shares(idle_team, needs):
    needs(can_run(), "root, systemd and a cgroup to write in")
    lab = idle_team
    lab.env = {name: value for name, value in lab.env.items() if not name.startswith("DIBS_")}
    lab.env["PATH"] = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
    roots = {"DIBS_HOME": lab.home, "DIBS_PORT": 0, "DIBS_SIMULATE_GPUS": "a100:4"}
    with Systemd(lab) as machine:

        def dibs(name, *words, **options):
            # They keep the right to read, since Python may lie where only root can look.
            caps = ("--inh-caps=+dac_override", "--ambient-caps=+dac_override")
            become = ("setpriv", f"--reuid={name}", f"--regid={name}", "--init-groups", *caps)
            return machine.run(*become, "dibs", *words, **options)

        def running():
            jobs = lab.get("/api/v1/jobs", status="running")["jobs"]
            return sorted((job["user"], job["queue"], len(job["allocated_gpus"])) for job in jobs)

        machine.run("sh", "-ec", BARE_MACHINE, "sh", lab.folder, os.path.dirname(sys.executable))
        machine.run("bash", "-ec", SYSTEMCTL + "".join(blocks_of(PAGE)[1:]), env=roots)
        lab.attach(None)

        dibs("ada", "submit", "--array", "1-4", "--gpus", "1", "--", "sleep", "600")
        assert running() == [("ada", "vision", 1)] * 4
        bos = json.loads(dibs("bo", "submit", "--format=json", "-g", "2", "--", "id", "-un").stdout)
        assert lab.output(bos["job_id"]) == "bo\n"
        dibs("bo", "submit", "--gpus", "2", "--", "sleep", "600")
        eventually(lambda: running() == [("ada", "vision", 1)] * 2 + [("bo", "speech", 2)])
        budgets = lab.get("/api/v1/budgets")["budgets"]
        assert [(each["name"], each["limit"]) for each in budgets] == [("ada", 500), ("bo", 500)]
        assert "in none of the groups" in dibs("dee", "list", code=1).stderr

        table = machine.run("dibs", "user", "import", ROOT / "examples/lab.csv", "--link").stdout
        assert re.findall(r"^(\w+) +(\w+)", table, re.MULTILINE)[1:] == [
            *(("ada", "changed"), ("bo", "unchanged"), ("cy", "added"))
        ]
        machine.run("dibs", "cancel", "--user", "ada")
        eventually(lambda: running() == [("bo", "speech", 2)])
        lab.call("PATCH", "/api/v1/users/bo", {"disabled": True, "unix_user": None})
        assert "has unlinked" in dibs("bo", "list", code=1).stderr
