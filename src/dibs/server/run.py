"""Runs a server in this process until it is told to stop."""

import asyncio
import logging
import os
import socket
import sys
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn
from urllib.parse import urlsplit

import uvloop
from msgspec.structs import replace

from dibs import __version__
from dibs.api.app import create_app
from dibs.api.joining import ServerInfo, address_for_jobs, login_command
from dibs.backends.local import LocalBackend
from dibs.backends.protocol import Backends
from dibs.backends.workers import Hub
from dibs.control.execution import successors
from dibs.control.loop.runner import ControlLoop
from dibs.control.policy.start_checks import NO_PROVIDER
from dibs.control.services.facade import Service
from dibs.control.services.people import account_watch
from dibs.control.services.people.authentication import Authenticator
from dibs.control.state.clock import SystemClock
from dibs.home import ON_DEMAND_VARIABLE, VISIBILITY_VARIABLES, Home, create_log_folder
from dibs.model.backend_messages import Report
from dibs.model.cloud import REPLICATE
from dibs.model.db_url import is_postgres, without_password
from dibs.model.errors import DatabaseAway, Standby, Unavailable
from dibs.model.job import JobFilter
from dibs.model.loopback import DEFAULT_PORT
from dibs.model.machines import read_boot_id
from dibs.model.people import User
from dibs.model.restores import RESTORE_ID
from dibs.model.states import Status
from dibs.model.text import plural
from dibs.node.gpus.source import GpuSource
from dibs.node.gpus.survey import Survey, sources_for
from dibs.node.inheritance import plain_environment
from dibs.node.monitor import describe_machine
from dibs.server.certificate import keep_own_certificate, read_certificate
from dibs.server.http import HttpServer
from dibs.server.locks import ServerLock
from dibs.server.logs import start_logging
from dibs.server.options import ServerOptions, load_options
from dibs.server.process import (
    on_stop_signal,
    raise_file_limit,
    return_memory_when_idle,
    tell_systemd_ready,
)
from dibs.server.sockets import address_of, listen_on_tcp, listen_on_unix, url_of
from dibs.server.standby import NOTICE, Restart, stand_by
from dibs.server.storage.db_copy import refuse_if_moved
from dibs.server.storage.home_binding import (
    claim_file,
    claim_shared,
    has_files,
    is_beside_database,
    refuse_unknown_jobs,
)
from dibs.server.storage.old_failures import read_old_failures
from dibs.server.storage.upkeep import Storage
from dibs.store import Store
from dibs.store.database import Database
from dibs.store.reader import Reader
from dibs.store.sqlite.database import DiskFull
from dibs.store.store import database_at
from dibs.web.site import StaticSite

log = logging.getLogger(__name__)


def run(
    home: Home,
    flags: Mapping[str, object],
    starter_notice: str | None,
    ready: Callable[[dict[str, Any]], None] | None,
) -> NoReturn:
    """Runs the server, and exits. In the background, `ready` gets the notices for its starter."""
    os.umask(0o077)
    restart = Restart(in_background=ready is not None)
    options = load_options(home, flags)
    start_logging(options.log_format)
    sources = sources_for(options.simulate_gpus) if options.local_jobs else []
    home.create()
    create_log_folder(options.log_dir)
    os.chdir("/")  # so that it keeps no mount busy
    locks = [ServerLock(home.server_lock, home.path, inherited=restart.lock)]
    if not (shared := is_postgres(options.database)):
        locks.append(ServerLock(f"{options.database}.lock", options.database))
    notices = list(filter(None, [home.notice, starter_notice]))
    port = restart.port or (DEFAULT_PORT if options.port is None else options.port)
    storage = Storage(home, options)
    database = storage.wrap(_open(options.database, may_wait=ready is None))
    active = not restart.port and database.take()
    address, on_loopback = address_of(options.host, _is_for_a_team(database, options, active))
    any_port = ON_DEMAND_VARIABLE in os.environ or options.port is None
    if own_certificate := not (on_loopback or options.tls or options.plain_http):
        public_host = urlsplit(options.public_url or "").hostname or ""
        path = keep_own_certificate(home, [options.host, public_host])
        options = replace(options, tls=(path, path))
    certificate, fingerprint = read_certificate(options.tls[0]) if options.tls else (None, None)
    tcp = listen_on_tcp(address, port, any_port, notices.append)
    port = tcp.getsockname()[1]
    if not (on_loopback or options.tls):
        notices.append("with --plain-http, tokens and environments cross the network unencrypted")
    info = ServerInfo(
        pid=os.getpid(),
        url=url_of(tcp, bool(options.tls)),
        socket=home.socket,
        home=home.path,
        database=without_password(options.database),
        config_dir=options.config_dir,
        log_dir=options.log_dir,
        version=__version__,
        public_url=options.public_url,
        plain_http=options.plain_http,
        fingerprint=fingerprint,
        certificate=certificate,
        own_certificate=own_certificate,
    )
    if own_certificate:
        notices.append(
            f"it serves HTTPS with its own certificate; to sign in: {login_command(info)}"
        )
    visible = {name: os.environ[name] for name in VISIBILITY_VARIABLES if name in os.environ}
    note = {"pid": info.pid, "url": info.url, "background": ready is not None, "flags": flags}
    note["plain_environment"] = plain_environment()
    # A standby answers no question, so `dibs server status` reads these here.
    note |= {"fingerprint": fingerprint, "certificate": certificate}

    def listen() -> list[socket.socket]:
        unix = listen_on_unix(home.socket)  # first, since whoever reads the note may connect
        for lock in locks:
            lock.write(note | {"variables": options.as_variables | visible})
        return [unix, tcp]

    def announce(last_notice: str | None) -> None:
        nonlocal ready
        notices.extend(filter(None, [last_notice]))
        for notice in notices:
            log.warning("%s", notice)
        log.info("dibs %s listens on %s and %s", __version__, info.url, info.socket)
        if ready:
            ready({"url": info.url, "notices": notices})
        else:
            tell_systemd_ready()
        ready = None  # a standby announces itself again when it takes over
        notices.clear()

    step_down = partial(restart.as_standby, port, locks[0])
    upkeep = partial(storage.maintain, start_afresh=restart.afresh)

    async def serve() -> None:
        if not active:
            notices.extend(storage.remember())
            if not await stand_by(database, home, options, listen(), lambda: announce(NOTICE)):
                return
            log.warning("no other server is active; this one takes over")
            address_of(options.host, _is_for_a_team(database, options, True))
        store = Store(database)
        if not shared:
            refuse_if_moved(store, options.database)
        refuse_unknown_jobs(store, home)
        if shared:
            notices.extend(claim_shared(store, home))
        else:
            claim_file(store, home)
        notices.extend(storage.prepare(store))
        notices.extend(_start_up_notices(home, store, options))
        await _serve(home, options, sources, store, info, listen(), announce, step_down, upkeep)

    async def serve_and_exit() -> NoReturn:
        try:
            await serve()
        except (DatabaseAway, Standby):
            if active:
                raise
            step_down()  # its takeover was cut short
        with suppress(OSError):
            os.unlink(home.socket)
            for lock in locks:
                lock.clear()
        if not shared:  # PostgreSQL's lock must last for as long as this process may act
            database.close()
        log.info("stopped; running jobs go on")
        sys.stderr.flush()
        # Everything is committed, and a thread may be stuck in a GPU driver or a long query.
        os._exit(0)

    uvloop.run(serve_and_exit())


async def _serve(
    home: Home,
    options: ServerOptions,
    sources: list[GpuSource],
    store: Store,
    info: ServerInfo,
    listeners: list[socket.socket],
    announce: Callable[[str | None], None],
    step_down: Callable[[], NoReturn],
    upkeep: Callable[[ControlLoop], Coroutine[None, None, None]],
) -> None:
    stop = asyncio.Event()
    on_stop_signal(stop.set)
    survey = Survey(sources, os.environ, options.ignore_gpu_processes)
    machine = describe_machine(options.resources, options.labels)

    cluster = None
    if options.cluster:
        from dibs.backends.kubernetes.cluster import KubernetesCluster

        with store.read() as reader:
            restore = reader.meta().get(RESTORE_ID)
        cluster = KubernetesCluster(
            options.cluster, store.installation, store.database.is_surely_held, restore
        )
        if notice := await cluster.connect():
            log.warning("%s", notice)

    def make_backends(report: Callable[[Report], None]) -> Backends:
        local = LocalBackend(home, options.log_dir, store.installation, machine, survey, report)
        # Only the server's own account can reach the socket in its home.
        local.server_for = lambda account: address_for_jobs(
            info, options.team_socket if account else home.socket
        )
        hub = Hub(local.files, report)
        hub.snapshot_source = local
        hub.may_renew_leases = store.database.is_surely_held
        if cluster:
            cluster.serve(local.files, report)
        cloud = None
        if options.cloud:
            from dibs.backends.replicate.provider import ReplicateProvider

            cloud = ReplicateProvider(options.cloud, local.files, report)
        local.lineup.is_enabled = is_beside_database(home, options.database)
        return Backends(local.files, local, hub, cloud, cluster, options.local_jobs, local.lineup)

    loop = ControlLoop(store, make_backends, SystemClock(read_boot_id()), options.settings)
    raise_file_limit()

    def lock_changed() -> None:
        if store.database.superseded and not stop.is_set():
            step_down()
        loop.reload()

    store.database.watch(partial(asyncio.get_running_loop().call_soon_threadsafe, lock_changed))
    _log_gpus_and_settings(loop, options)
    loop.start()

    async def ready() -> None:
        announce(await server.open_to_team() if loop.state.directory.team_mode else None)

    service, access = Service(loop, options.config_dir), Authenticator(loop)
    app = StaticSite(create_app(service, access, info), access)
    server = HttpServer(app, home, options, stop, ready)
    if options.team_socket:
        service.people.open_to_team = server.open_to_team
    sampling = asyncio.create_task(service.dashboard.gpu_history.keep())
    catching_up = asyncio.create_task(read_old_failures(loop))
    tidying = asyncio.create_task(upkeep(loop))
    keeping_trees = asyncio.create_task(service.snapshots.keep())
    expiring_logs = asyncio.create_task(service.log_retention.keep())
    trimming = asyncio.create_task(return_memory_when_idle(lambda: loop.version))
    watching_accounts = asyncio.create_task(account_watch.watch(loop))
    await server.serve(listeners)
    watching_accounts.cancel()
    with suppress(Unavailable):
        if loop.state.successors.offered:
            await loop.do(successors.stop)
    trimming.cancel()
    expiring_logs.cancel()
    catching_up.cancel()
    tidying.cancel()
    keeping_trees.cancel()
    sampling.cancel()


def _open(location: str, may_wait: bool) -> Database:
    """Opens the database, waiting out a full disk unless a command is waiting for this start."""
    told = False
    while True:
        try:
            return database_at(location)
        except DiskFull as error:
            if not may_wait:
                raise
            if not told:
                log.error("%s; waiting for room", error)
            told = True
            time.sleep(1)


def _is_for_a_team(database: Database, options: ServerOptions, active: bool) -> bool:
    try:
        with database.reading() as connection:
            reader = Reader(connection)
            settings = {**options.settings, **reader.meta().get("settings", {})}
            return bool(settings.get("signup_groups") or reader.records("user", User))
    except Unavailable:
        if active:
            raise
        return True  # a standby serves nobody, and asks again when it takes over


def _start_up_notices(home: Home, store: Store, options: ServerOptions) -> Iterator[str]:
    with store.read() as reader:
        in_cloud = reader.count(JobFilter(statuses=frozenset({Status.RUNNING}), provider=REPLICATE))
        completed = JobFilter(statuses=frozenset({Status.COMPLETED}))
        lacks_logs = not has_files(options.log_dir) and reader.jobs(completed, 1)
    if lacks_logs:
        yield (
            f"{options.log_dir} is empty, so earlier jobs' logs are missing; move them there, "
            "or name their folder with --log-dir"
        )
    if in_cloud and not options.cloud:
        yield f"{plural(in_cloud, 'cloud job')} may be running unwatched: {NO_PROVIDER}"
    others = (name for name in os.listdir(home.records) if name != store.installation)
    if any(has_files(home.records_of(name)) for name in others):
        this = without_password(options.database)
        yield f"jobs of a database other than {this} ran here; --db brings them back"
    if options.config_dir != home.configs and not os.path.isdir(options.config_dir):
        yield f"the config folder {options.config_dir} does not exist"


def _log_gpus_and_settings(loop: ControlLoop, options: ServerOptions) -> None:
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
