"""Reading configs for someone who may have fewer rights than the server."""

import os
import re
import stat
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from dibs import configs
from dibs.accounts import Account
from dibs.control.public_files import read_if_public
from dibs.model.env_files import read_variables
from dibs.model.limits import MAX_BODY_BYTES
from dibs.model.text import quote

_SECRET_KEY = re.compile(
    r"(^|_)(token|key|key_id)$|secret|password|credential|webhook_url", re.IGNORECASE
)


class ConfigFolder:
    """What lies in it was put there for everyone. Any other file takes the submitter's rights."""

    def __init__(self, root: str, account: Account | None = None, trusted: bool = True) -> None:
        self.root, self._account, self._trusted = root, account, trusted

    def snapshot(self, name: str, cwd: str, env: Mapping[str, str]) -> tuple[str, dict[str, str]]:
        """With the config's one true name, since rules go by it and a path has many spellings."""
        path = configs.find_named(self.root, name)
        true_name = configs.name_of(os.path.relpath(path, self.root))
        if true_name == ".":  # the root's own config.json
            true_name = "config"
        return true_name, configs.take_snapshot(path, cwd, env, self._read)

    def shown_values(self, name: str) -> dict[str, Any]:
        _, snapshot = self.snapshot(name, self.root, {})
        variables = read_variables(snapshot.get(configs.ENV_FILE, ""), {})
        config = configs.TrainingConfig.of(snapshot, variables, f"the config {quote(name)}")
        shown: dict[str, Any] = _masked(config.values)
        return shown

    def _read(self, path: str) -> str | None:
        if self._account is None and self._trusted:
            return configs.read_if_there(path)
        read = self._account.read if self._account else read_if_public
        raw = self._read_inside(path)
        raw = read(path, MAX_BODY_BYTES + 1) if raw is None else raw
        return None if raw is None else configs.decode_text(raw, path)

    def _read_inside(self, path: str) -> bytes | None:
        """It asks where the file is once it holds it, since a link can be swapped at any time."""
        if ".." in path.split("/") or not path.startswith(os.path.join(self.root, "")):
            return None
        with suppress(OSError, ValueError):
            held = os.open(path, os.O_PATH)
            try:
                handle, inside = f"/proc/self/fd/{held}", os.path.realpath(self.root) + "/"
                if os.readlink(handle).startswith(inside) and stat.S_ISREG(os.fstat(held).st_mode):
                    with open(handle, "rb") as file:
                        return file.read(MAX_BODY_BYTES + 1)
            finally:
                os.close(held)
        return None


def _masked(value: Any) -> Any:
    if isinstance(value, list):
        return [_masked(item) for item in value]
    if isinstance(value, dict):
        return {
            key: "***"
            if item and isinstance(item, str) and _SECRET_KEY.search(key)
            else _masked(item)
            for key, item in value.items()
        }
    return value
