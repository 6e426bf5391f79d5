"""Warns of a sweep whose command sends all its jobs' output to one folder."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from dibs.model import placeholders
from dibs.model.job import JobSpec
from dibs.model.text import quote

# Such as `--output_dir`, `--save-path`, `--out`, `trainer.default_root_dir` or `hydra.run.dir`.
# A checkpoint's path is left out, since it is as often one that is read.
_OPTION = re.compile(
    r"(--|\+{0,2})(\w+\.)*"
    r"(out(put)?|save|ckpt|checkpoint|run|work|results?|default_root|hydra\.(run|sweep)"
    r"|log(s|ging)?|exp(eriment)?)[-_.]?(dir(ectory)?|folder)"
    r"|(--|\+{0,2})(\w+\.)*(out(put)?|save)[-_]?(path|root|file)|--out(put)?"
)
_NO_FOLDER = re.compile(r"-.*|/dev/\w+|json|csv|yaml|text|[Nn]one|null")
# A variable or a command may differ from job to job. Hydra's clock does not, within a second.
_MAY_DIFFER = re.compile(r"\$(?!\{now:)|`")


def warnings(spec: JobSpec, axes: Mapping[str, Sequence[str]]) -> Iterator[str]:
    if spec.image or spec.cloud:  # each such job has a disk of its own
        return
    for option, folder in _folders_in(spec):
        used = placeholders.names_in([folder])
        missing = [name for name, values in axes.items() if len(values) > 1 and name not in used]
        if missing and not _MAY_DIFFER.search(folder):
            names = " and ".join(f"{{{name}}}" for name in missing[:5])
            yield (
                f"several of its jobs get {option} {quote(folder)}, and may overwrite each other's "
                f"files there; put {names} in it"
            )


def _folders_in(spec: JobSpec) -> Iterator[tuple[str, str]]:
    words: list[str] = []
    for nth, word in enumerate(spec.command):
        words += word.split() if placeholders.is_script(spec.command, nth) else [word]
    for word, following in pairwise([*words, ""]):
        option, equals, value = word.strip("'\"").partition("=")
        folder = value if equals else following if option.startswith("--") else ""
        if folder and not _NO_FOLDER.fullmatch(folder) and _OPTION.fullmatch(option[:100]):
            yield option, folder.strip("'\"")
