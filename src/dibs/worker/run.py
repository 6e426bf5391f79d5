"""Runs a worker in this process until it is dismissed, or told to stop."""

import asyncio
import glob
import logging
import os
import secrets
import shutil
from functools import partial

import uvloop
from msgspec.structs import replace

from dibs import __version__
from dibs.backends.local import LocalBackend
from dibs.home import Home, account_name, shared_snapshots_of
from dibs.model.backend_messages import RunOptions
from dibs.model.errors import DibsError
from dibs.model.machines import read_boot_id
from dibs.model.workers import Facts
from dibs.node.gpus.survey import Survey, sources_for
from dibs.node.job_files import JobFiles
from dibs.node.monitor import describe_machine
from dibs.server.locks import ServerLock
from dibs.server.logs import logging_a_fatal_error, start_logging
from dibs.server.process import on_stop_signal, raise_file_limit
from dibs.worker.agent import Agent
from dibs.worker.options import WorkerOptions

log = logging.getLogger(__name__)


@logging_a_fatal_error()
def run(options: WorkerOptions) -> None:
    home = options.home
    start_logging(options.log_format)
    os.umask(0o077)
    home.create()
    ServerLock(home.server_lock, "this token on this machine", "worker")
    os.chdir("/")  # so that it keeps no mount busy
    if uvloop.run(_work(home, options, instance := _instance(home))):
        _remove_all_but_trees(home, instance)


async def _work(home: Home, options: WorkerOptions, instance: str) -> bool:
    """Runs the agent. Returns True if it was dismissed, and False if it was told to stop."""
    sources = sources_for(options.simulate_gpus, f"{instance[:8]}-")
    survey = Survey(sources, os.environ, options.ignore_gpu_processes)
    machine = describe_machine(options.resources, options.labels)
    machine = replace(machine, shared_fs=options.shared_fs)
    facts = Facts(
        instance=instance,
        boot=read_boot_id(),
        name=options.name,
        persistent=options.persistent,
        runs_as_root=os.geteuid() == 0,
        account=account_name(),
        trust=options.trust,
        pass_env=options.pass_env,
        snapshots=home.snapshots,
        shared_snapshots=shared_snapshots_of(instance),
        version=__version__,
        run_options=RunOptions.__struct_fields__,
    )
    make_backend = partial(LocalBackend, home, home.logs, instance, machine, survey)
    os.makedirs(records := home.records_of(instance), exist_ok=True)
    agent = Agent(make_backend, records, options.workdir, facts, options.address)
    raise_file_limit()
    working = asyncio.create_task(agent.run(options.servers, options.token))
    on_stop_signal(working.cancel)
    try:
        await working
    except asyncio.CancelledError:
        log.info("stopped; running jobs go on, and are taken up when it is started again")
        return False
    except DibsError as error:
        left = len(os.listdir(records))
        note = f" (jobs left as they are here: {left})" if left else ""
        raise DibsError(f"{error}{note}") from None
    return True


def _remove_all_but_trees(home: Home, instance: str) -> None:
    """Removes a dismissed worker's state. What jobs wrote in their trees may still be wanted."""
    files = JobFiles(home.logs, home.snapshots, shared_snapshots_of(instance))
    folders = (files.trees_folder(for_other_account) for for_other_account in (False, True))
    kept = [folder for folder in folders if glob.glob("*", root_dir=folder)]
    if kept:
        log.warning("the files of jobs with a snapshot are left in %s", " and ".join(kept))
    if files.trees_folder(for_other_account=False) in kept:
        for folder in (home.logs, home.records):
            shutil.rmtree(folder, ignore_errors=True)
    else:
        shutil.rmtree(home.path, ignore_errors=True)


def _instance(home: Home) -> str:
    """Returns this worker's instance id, which is the name of its records' folder, or a new one."""
    known = (name for name in sorted(os.listdir(home.records)) if name.isalnum())
    return next(known, None) or secrets.token_hex(8)
