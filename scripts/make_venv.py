"""Makes or updates `.venv`. `scripts/setup` runs this with a Python that is new enough."""

import fcntl
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
INPUTS = (ROOT / "pyproject.toml", ROOT / "constraints.txt")


def made_here(stamp: Path) -> bool:
    """A virtual environment that was copied or moved still points at its old checkout."""
    return PYTHON.exists() and stamp.exists() and stamp.read_text().strip() == str(ROOT)


def is_current(stamp: Path) -> bool:
    return made_here(stamp) and all(p.stat().st_mtime <= stamp.stat().st_mtime for p in INPUTS)


def run(*command: str | Path, advice: str) -> None:
    if subprocess.run(command, stdout=sys.stderr).returncode:
        sys.exit(f"dibs: set-up failed; {advice}")


def main(kind: str) -> None:
    stamps = [VENV / f"installed-{name}" for name in {"run", kind}]
    with open(ROOT / ".venv.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # commands that race set up once
        if all(map(is_current, stamps)):
            return
        print(f"dibs: setting up {VENV}", file=sys.stderr)
        if not made_here(VENV / "installed-run"):
            advice = "on Debian or Ubuntu, install python3-venv"
            run(sys.executable, "-m", "venv", "--clear", VENV, advice=advice)
        run(
            *(PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"),
            *("--constraint", ROOT / "constraints.txt"),
            *("--editable", f"{ROOT}[{'dev' if kind == 'dev' else 'notify'}]"),
            advice="pip says why above",
        )
        run(PYTHON, "-m", "compileall", "-q", ROOT / "src", advice="the source does not compile")
        for stamp in stamps:
            stamp.write_text(f"{ROOT}\n")


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except OSError as error:
        sys.exit(f"dibs: set-up failed; {error}. It needs a checkout that you can write to")
