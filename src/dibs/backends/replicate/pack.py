"""A program that zips datasets with the rights of whoever submitted them.

Standard input is its order, as JSON, and standard output is the archive's file. Standard error
gets a line of JSON for each step.
"""

import encodings.cp437  # noqa: F401  (zipfile loads it late, when this account may not be able to)
import json
import os
import sys
import zipfile
from collections.abc import Iterator


def main() -> None:
    order = json.load(sys.stdin)
    if account := order["account"]:
        os.setgroups(account["groups"])
        os.setgid(account["gid"])
        os.setuid(account["uid"])
    try:
        files = [file for name, folder in order["folders"].items() for file in _files(name, folder)]
        _tell(files=len(files), total=(total := sum(size for *_, size in files)))
        done = told = 0
        # Images and videos are compressed already.
        with zipfile.ZipFile(sys.stdout.buffer, "w", strict_timestamps=False) as archive:
            for path, name, size in files:
                archive.write(path, name)
                done += size
                if (tenths := done * 10 // max(total, 1)) > told:
                    _tell(percent=(told := tenths) * 10)
        sys.stdout.buffer.flush()
    except (OSError, UnicodeError) as error:
        _tell(error=str(error))
        os._exit(1)


def _files(name: str, folder: str) -> Iterator[tuple[str, str, int]]:
    def fail(error: OSError) -> None:
        raise error

    seen = set()
    for place, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        if (real := os.path.realpath(place)) in seen:  # links may form a loop
            folders.clear()
            continue
        seen.add(real)
        folders.sort()
        for path in (os.path.join(place, each) for each in sorted(names)):
            if os.path.isfile(path):
                yield path, os.path.join(name, os.path.relpath(path, folder)), os.path.getsize(path)


def _tell(**step: object) -> None:
    print(json.dumps(step), file=sys.stderr, flush=True)


if __name__ == "__main__":
    main()
