"""Runs a server in this process until it is told to stop."""

import asyncio
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NoReturn

import uvloop

from dibs import __version__
from dibs.api.app import create_app
from dibs.api.v1.service import ServerInfo
from dibs.backends import Backends
from dibs.backends.local import LocalBackend
from dibs.backends.workers.hub import Hub
from dibs.control.access import Access
from dibs.control.clock import SystemClock
from dibs.control.gate import NO_PROVIDER
from dibs.control.loop import ControlLoop
from dibs.control.service import Service
from dibs.home import VISIBILITY_VARIABLES, Home
from dibs.model.changes import Changes
from dibs.model.cloud import REPLICATE
from dibs.model.errors import Invalid
from dibs.model.job import JobFilter
from dibs.model.launch import Report
from dibs.model.people import User
from dibs.model.states import Status
from dibs.model.text import plural
from dibs.node.gpus.source import GpuSource
from dibs.node.gpus.survey import Survey, sources_for
from dibs.node.monitor import describe_machine
from dibs.node.runner import read_boot_id
from dibs.server.http import HttpServer
from dibs.server.locks import ServerLock
from dibs.server.options import DEFAULT_PORT, Options, load_options
from dibs.server.process import raise_file_limit, start_logging
from dibs.server.sockets import address_of, listen_on_tcp, listen_on_unix, url_of
from dibs.store import Store

log = logging.getLogger(__name__)


def run(
    home: Home,
    flags: Mapping[str, object],
    any_port: bool,
    ready: Callable[[dict[str, Any]], None] | None,
) -> NoReturn:
    """`ready` is for a server in the background, and gets the notices for whoever started it."""
    start_logging()
    os.umask(0o077)
    options = load_options(home, flags)
    sources = sources_for(options.simulate_gpus) if options.local_jobs else []
    home.create()
    os.chdir("/")  # so that it keeps no mount busy
    locks = [
        ServerLock(home.server_lock, home.path),
        ServerLock(f"{options.database}.lock", options.database),
    ]
    notices = [home.notice] if home.notice else []
    port = DEFAULT_PORT if options.port is None else options.port
    store = Store(options.database)
    with store.read() as reader:
        address, on_loopback = address_of(options.host, bool(reader.records("user", User)))
    tcp = listen_on_tcp(address, port, any_port or options.port is None, notices.append)
    if not (on_loopback or options.tls):
        notices.append("without --tls-cert and --tls-key, tokens cross the network unencrypted")
    _claim_database(store, home)
    notices += _oddities(home, store, options)
    info = ServerInfo(
        pid=os.getpid(),
        url=url_of(tcp, bool(options.tls)),
        socket=home.socket,
        home=home.path,
        database=options.database,
        config_dir=options.config_dir,
        version=__version__,
        public_url=options.public_url,
    )
    visible = {name: os.environ[name] for name in VISIBILITY_VARIABLES if name in os.environ}
    note = {"pid": info.pid, "url": info.url, "background": ready is not None, "flags": flags}
    for lock in locks:
        lock.write(note | {"variables": options.as_variables | visible})

    def announce(last_notice: str | None) -> None:
        notices.extend(filter(None, [last_notice]))
        for notice in notices:
            log.warning("%s", notice)
        log.info("dibs %s listens on %s and %s", __version__, info.url, info.socket)
        if ready:
            ready({"url": info.url, "notices": notices})

    async def serve(listeners: list[socket.socket]) -> NoReturn:
        await _serve(home, options, sources, store, info, listeners, announce)
        with suppress(OSError):
            os.unlink(home.socket)
            for lock in locks:
                lock.clear()
        store.close()
        log.info("stopped; running jobs go on")
        sys.stderr.flush()
        # Everything is committed, and a thread may be stuck in a GPU driver or a long query.
        os._exit(0)

    uvloop.run(serve([listen_on_unix(home.socket), tcp]))


async def _serve(
    home: Home,
    options: Options,
    sources: list[GpuSource],
    store: Store,
    info: ServerInfo,
    listeners: list[socket.socket],
    announce: Callable[[str | None], None],
) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    survey = Survey(sources, os.environ, options.ignore_gpu_processes)
    machine = describe_machine(options.resources, options.labels)

    def make_backends(report: Callable[[Report], None]) -> Backends:
        local = LocalBackend(home, store.installation, machine, survey, report)
        backends = Backends(local, Hub(local.files, report), local_jobs=options.local_jobs)
        if options.cloud is None:
            return backends
        from dibs.backends.replicate.provider import ReplicateProvider

        return backends._replace(
            cloud=ReplicateProvider(options.cloud, local.files, home.path, report)
        )

    loop = ControlLoop(store, make_backends, SystemClock(read_boot_id()), options.settings)
    raise_file_limit()
    _describe(loop, options)
    loop.start()

    async def ready() -> None:
        announce(await server.open_to_team() if loop.state.directory.team_mode else None)

    service = Service(loop, options.config_dir)
    server = HttpServer(create_app(service, Access(loop), info), home, options, stop, ready)
    service.when_user_added = server.open_to_team
    await server.serve(listeners)


def _claim_database(store: Store, home: Home) -> None:
    """The records of running jobs are in the home. Without them, those jobs would run twice."""
    with store.read() as reader:
        before = reader.meta().get("home")
    if before != home.path:
        there, here = (h.records_of(store.installation) for h in (Home(before or home.path), home))
        if _has_files(there) and os.path.realpath(there) != os.path.realpath(here):
            raise Invalid(f"this database has jobs running under DIBS_HOME={before}; use that")
        store.commit(Changes(meta={"home": home.path}))


def _oddities(home: Home, store: Store, options: Options) -> Iterator[str]:
    with store.read() as reader:
        in_cloud = reader.count(JobFilter(statuses=frozenset({Status.RUNNING}), provider=REPLICATE))
    if in_cloud and not options.cloud:
        yield f"{plural(in_cloud, 'cloud job')} may be running unwatched: {NO_PROVIDER}"
    others = (name for name in os.listdir(home.records) if name != store.installation)
    if any(_has_files(home.records_of(name)) for name in others):
        yield f"jobs of a database other than {options.database} ran here; --db brings them back"
    if options.config_dir != home.configs and not os.path.isdir(options.config_dir):
        yield f"the config folder {options.config_dir} does not exist"


def _has_files(folder: str) -> bool:
    return os.path.isdir(folder) and bool(os.listdir(folder))


def _describe(loop: ControlLoop, options: Options) -> None:
    state = loop.state
    for device in state.fleet.local.devices:
        log.info("GPU %d: %s %s", device.index, device.name, device.fault or device.uuid)
    if state.fleet.local.gpu_note:
        log.info("GPUs: %s", state.fleet.local.gpu_note)
    for name, value in options.settings.items():
        if state.stored_settings.get(name, value) != value:
            log.warning(
                "%s is %s, as `dibs limits set` left it; `dibs limits reset %s` makes it %s",
                *(name, state.stored_settings[name], name, value),
            )
