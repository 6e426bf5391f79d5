"""The process that does one task on snapshots' files, and speaks on its standard input and output.

A process of its own can take on a job's account, and costs a server no memory and no time.
"""

import os
import signal
import sys
from contextlib import suppress
from typing import Any

from dibs.model.errors import DibsError
from dibs.model.text import os_to_wire, printable, wire_to_os
from dibs.node.keeper.command import CannotStart
from dibs.node.snapshots.trees import Tree
from dibs.snapshots.content import ContentStore
from dibs.snapshots.manifest import FileEntry, read_manifest
from dibs.snapshots.pipe import Pipe
from dibs.snapshots.results import lower_priority
from dibs.snapshots.transfer import FileChanged, receive_snapshot, send_snapshot


def main() -> None:
    def write(content: bytes) -> None:
        sys.stdout.buffer.write(content)
        sys.stdout.buffer.flush()

    # A half-made tree is removed on the way out.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    pipe = Pipe(sys.stdin.buffer, write)
    failure: DibsError | None = None
    os.umask(0o077)
    try:
        _carry_out(pipe, pipe.receive())
    except DibsError as error:
        failure = error
    except CannotStart as error:
        failure = DibsError(str(error))
    except OSError as error:
        where = f": {os_to_wire(error.filename)}" if isinstance(error.filename, str) else ""
        failure = DibsError(printable(f"{error.strerror}{where}"))
    with suppress(BrokenPipeError):
        if failure:
            pipe.send_error(failure)
        pipe.flush()
    os._exit(bool(failure))  # Python would try once more to write to a pipe that has gone


def _carry_out(pipe: Pipe, task: dict[str, Any]) -> None:
    def tree(folder: str | None = None) -> Tree:
        order = task["tree"]
        copy = wire_to_os(order["copy"])
        return Tree(task["trees"], folder or order["folder"], copy, order["account"])

    def store(user_id: int) -> ContentStore:
        return ContentStore(task["content"], user_id)

    match task["do"]:
        case "receive":
            its = store(task["user_id"])
            in_use = task["in_use"].get(str(task["user_id"]), ())
            receive_snapshot(pipe, its, task["digest"], task["limit"], in_use)
        case "send":
            _send(pipe, store(task["user_id"]), task["digest"])
        case "sweep":
            for name in filter(str.isdecimal, os.listdir(task["content"])):
                store(int(name)).sweep(task["in_use"].get(name, ()))
            pipe.send(None)
        case "measure":
            pipe.send([store(int(user_id)).used() for user_id in task["in_use"]])
        case "build":
            order = task["tree"]
            os.umask(task["umask"] & 0o077)
            earlier = tree(order["earlier"]) if order["earlier"] else None
            its = store(order["user_id"])
            pipe.send(tree().build(its, order["digest"], earlier, order["resumes"]))
        case "locate" | "survey":
            found = tree().locate() if task["do"] == "locate" else tree().survey()
            pipe.send(found and found | {"path": os_to_wire(found["path"])})
        case "fetch":
            lower_priority()
            tree().serve(pipe)
        case "remove":
            tree().remove()
            pipe.send(None)


def _send(pipe: Pipe, store: ContentStore, digest: str) -> None:
    def files() -> list[FileEntry]:
        return read_manifest(encoded).files

    encoded = store.encoded_manifest(digest)
    try:
        send_snapshot(pipe, encoded, files, store.open)
    except FileChanged as error:
        raise store.drop(error.file) from None
