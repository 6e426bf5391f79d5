"""Stands in for the helper process that makes, surveys and removes a machine's trees.

A tree is the set of the runs that have written in it. No machine shares the submitter's disk, and
each has every snapshot's content already.
"""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

from dibs.snapshots.pipe import packed

TREES = "/trees/"


@asynccontextmanager
async def helper(_, task):
    """Stands in for `SnapshotTasks._helper`. Its work may be done and its answer lost."""
    machine = asyncio.get_running_loop().machine
    await asyncio.sleep(machine.world.chance.choice((0.01, 0.01, 0.3)))
    output = [packed(_carry_out(machine, task))]
    await asyncio.sleep(machine.world.chance.choice((0, 0, 0.3)))

    async def read(_size=None):
        return output.pop() if output else b""

    async def communicate():
        return await read(), None

    async def succeed():
        return 0

    stdin = SimpleNamespace(write=len, drain=succeed, close=lambda: None)
    stdout = SimpleNamespace(read=read)
    yield SimpleNamespace(stdin=stdin, stdout=stdout, communicate=communicate, wait=succeed)


def _carry_out(machine, task):
    trees, folder = machine.trees, task.tree and task.tree.folder
    place = {"path": f"{TREES}{folder}", "is_shared": False}
    machine.world.timeline.tell(f"{machine.name}'s helper: {task.do} {folder or ''}")
    match task.do:
        case "receive":
            return True
        case "build":
            if task.tree.resumes and not trees.keys() & {folder, task.tree.earlier}:
                machine.world.timeline.fail(f"{machine.name} is to go on from files that it lacks")
            trees.setdefault(folder, set(trees.get(task.tree.earlier, ())))
            return place | {"absent_original": None}
        case "locate":
            return place
        case "survey":
            return place | {"files": len(trees[folder])} if folder in trees else {}
        case "remove" if folder in trees:
            machine.when_tree_removed(machine, trees.pop(folder))
    return None
