"""Hosts in network namespaces of their own, joined by a bridge in the first one."""

import os
import subprocess

from tests.support.lab import DIBS

_DROP_ALL = """
table inet cut {
    chain in { type filter hook input priority 0; iifname != lo drop; }
    chain out { type filter hook output priority 0; oifname != lo drop; }
}
"""


class Host:
    def __init__(self, name, number):
        self.namespace, self.address = f"dibs-{os.getpid()}-{name}", f"10.77.0.{number}"
        self.enter = ["ip", "netns", "exec", self.namespace]
        self.dibs = [*self.enter, *DIBS]
        self.is_cut = False

    def run(self, command, text=None):
        subprocess.run([*self.enter, *command.split()], input=text, text=True, check=True)

    def cut(self):
        """Packets vanish, as on a broken network: nobody is told."""
        self.run("nft -f -", _DROP_ALL)
        self.is_cut = True

    def restore(self):
        self.run("nft flush ruleset")
        self.is_cut = False


class Network:
    def __init__(self, *names):
        self.hosts = [Host(name, number) for number, name in enumerate(names, 1)]

    def __enter__(self):
        hub, *others = self.hosts
        for host in self.hosts:
            subprocess.run(["ip", "netns", "add", host.namespace], check=True)
            host.run("ip link set lo up")
        hub.run("ip link add eth0 type bridge")
        for number, host in enumerate(others):
            hub.run(f"ip link add port{number} type veth peer name eth0 netns {host.namespace}")
            hub.run(f"ip link set port{number} master eth0 up")
        for host in self.hosts:
            host.run(f"ip addr add {host.address}/24 dev eth0")
            host.run("ip link set eth0 up")
        return self.hosts

    def __exit__(self, *_):
        for host in self.hosts:
            subprocess.run(["ip", "netns", "delete", host.namespace], check=False)
