"""A worker's options, from its flags."""

import ipaddress
import os
import re
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from dibs.client.endpoint import Endpoint, check_token, parse_urls, refuse_plain_http
from dibs.configs import read_text
from dibs.home import Home, find_home
from dibs.model.errors import Invalid
from dibs.model.fingerprints import parse_fingerprints
from dibs.model.people import check_handle, read_trusted
from dibs.model.text import check_labels, quote
from dibs.model.workers import TOKEN_PREFIX, worker_id_in
from dibs.node.gpus.survey import sources_for
from dibs.node.monitor import read_resources


class WorkerOptions(Struct, frozen=True, kw_only=True):
    home: Home
    servers: Sequence[Endpoint]
    token: str
    name: str | None
    persistent: bool
    shared_fs: bool
    labels: dict[str, str]
    resources: dict[str, int]
    pass_env: tuple[str, ...]
    trust: tuple[str, ...]
    simulate_gpus: str | None
    ignore_gpu_processes: tuple[str, ...]
    address: str | None
    workdir: str
    log_format: str


def read_options(flags: dict[str, Any]) -> WorkerOptions:
    written = read_text(flags["token_file"]) if flags["token_file"] else flags["worker_token"]
    token = check_token(written or "", "the worker's token") or ""
    if not (worker_id := worker_id_in(token)):
        raise Invalid(
            f"a worker's token begins with {TOKEN_PREFIX}; `dibs node add NAME` makes one"
        )
    if not os.path.isdir(workdir := os.path.abspath(flags["workdir"] or ".")):
        raise Invalid(f"--workdir: {quote(workdir)} is not a directory")
    if (address := flags["address"]) and not _is_host(address):
        raise Invalid(
            f"--address: {quote(address)} is not a host's name or IP address, without a port"
        )
    ca_cert = flags["ca_cert"] and os.path.abspath(flags["ca_cert"])
    pins = parse_fingerprints(flags["fingerprint"] or "", "--fingerprint")
    servers = [
        server._replace(ca_cert=ca_cert, fingerprints=pins, plain_http=flags["plain_http"])
        for server in parse_urls(flags["orchestrator_url"], "--orchestrator-url")
    ]
    for server in servers:
        refuse_plain_http(server)
    sources_for(flags["simulate_gpus"])
    return WorkerOptions(
        home=Home(os.path.join(find_home().path, "workers", worker_id)),
        servers=servers,
        token=token,
        name=flags["name"] and check_handle("the worker's name", flags["name"]),
        persistent=flags["persistent"],
        shared_fs=flags["shared_fs"],
        labels=check_labels(_pairs("--label", flags["label"])),
        resources=read_resources(_pairs("--resources", _words([flags["resources"]]))),
        pass_env=_words(flags["pass_env"]),
        trust=read_trusted(flags["trust"]),
        simulate_gpus=flags["simulate_gpus"],
        ignore_gpu_processes=_words([flags["ignore_gpu_processes"]]),
        address=address,
        workdir=workdir,
        log_format=flags["log_format"] or "text",
    )


def _is_host(text: str) -> bool:
    try:
        return not ipaddress.ip_address(text).is_unspecified
    except ValueError:
        return bool(re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]*", text))


def _words(lists: Sequence[str | None]) -> tuple[str, ...]:
    return tuple(word.strip() for each in lists for word in (each or "").split(",") if word.strip())


def _pairs(option: str, entries: Sequence[str]) -> dict[str, str]:
    if bad := [entry for entry in entries if "=" not in entry]:
        raise Invalid(f"{option}: {quote(bad[0])} is not NAME=VALUE")
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}
