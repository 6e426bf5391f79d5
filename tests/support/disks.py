"""Small real disks, to fill."""

import os
import re
import subprocess
from contextlib import contextmanager, suppress

GAP = re.compile(rb"\ndibs: ([0-9,]+) bytes of output are missing here, since [^\n]*\n")
HOLDING = re.compile(rb"\ndibs: the disk is nearly full;[^\n]*\n")


@contextmanager
def small_disk_at(folder, size):
    folder.mkdir()
    subprocess.run(
        ["mount", "-t", "tmpfs", "-o", f"size={size},mode=700", "dibs", folder], check=True
    )
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def ext4_disk_at(folder):
    """Unlike a tmpfs it keeps a fifth for root, which is more than the database's reserve."""
    folder.mkdir()
    image = folder.with_suffix(".img")
    subprocess.run(["mkfs.ext4", "-q", "-m", "20", "-b", "4096", image, "64M"], check=True)
    subprocess.run(["mount", "-o", "loop", image, folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
        image.unlink()


def fill(folder, but=0):
    """Leaves only that many bytes free, and returns the file that takes the rest."""
    filler = folder / "filler"
    with open(filler, "ab", buffering=0) as file:
        with suppress(OSError):
            while True:
                file.write(bytes(2**20))
        file.truncate(file.tell() - but)
    return filler


def free_bytes(folder):
    disk = os.statvfs(folder)
    return disk.f_bavail * disk.f_frsize


def missing_from(log, whole):
    """Checks that a log is the start and the end of `whole`, and returns the stated gap."""
    head, count, tail = GAP.split(HOLDING.sub(b"", log))
    missing = int(count.replace(b",", b""))
    assert whole.startswith(head)
    assert tail
    assert whole[len(head) + missing :] == tail
    return missing


def story_of_loss(job):
    (event,) = (event for event in job["events"] if event["kind"] == "output_lost")
    return event["cause"]


def counted_to(last):
    return b"".join(b"%d\n" % number for number in range(1, last + 1))
