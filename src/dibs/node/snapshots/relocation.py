"""Points a launch at a tree that is not on its submitter's disk."""

import re

from msgspec.structs import replace

from dibs.model.backend_messages import Launch
from dibs.model.placeholders import MARK, is_script, marked, with_path
from dibs.node.inheritance import plain_environment


def in_tree(launch: Launch, tree: str, absent_original: str | None) -> Launch:
    """Returns the launch with each path into the submitter's copy led into `tree` instead.

    So is each path into an original that this machine lacks, such as one for results, which would
    otherwise be written where no fetch finds them.
    """
    order = launch.tree
    assert order is not None

    def moved(text: str, for_shell: bool = False) -> str:
        text = marked(text, order.copy, for_shell)
        if absent_original and absent_original in text:
            text = re.sub(rf"(?<![\w./~}}$-]){re.escape(absent_original)}(?![\w.+~-])", MARK, text)
        return with_path(text, tree, for_shell)

    env = {name: moved(value) for name, value in launch.env.items() if name not in order.personal}
    output, error = (path and moved(path) for path in (launch.options.output, launch.options.error))
    return replace(
        launch,
        command=tuple(moved(w, is_script(launch.command, n)) for n, w in enumerate(launch.command)),
        cwd=moved(launch.cwd),
        options=replace(launch.options, output=output, error=error),
        path_stayed="PATH" not in launch.pinned,
        env=plain_environment() | env if launch.account is None else env,
    )
