"""The docs say what is so."""

import os
import re
import shutil
import sys

import click

from dibs.model.reasons import ReasonCode
from dibs.model.settings import Settings
from tests.live.cli.test_cli import every_command
from tests.support.lab import ROOT, eventually
from tests.support.workers import join

INDEX = (ROOT / "docs/README.md").resolve()
DOCS = set(INDEX.parent.rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS)]
MANUAL = "\n".join(page.read_text() for page in PAGES if page.name != "CHANGELOG.md")


def blocks_of(name):
    return re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / name).read_text(), re.DOTALL)


def links_of(page):
    """Returns the file and the heading of each link that stays within the repository."""
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    return [((page.parent / file).resolve() if file else page, heading) for file, heading in links]


def run_page(lab, name):
    return run_blocks(lab, blocks_of(name))


def run_blocks(lab, blocks, **env):
    (lab.work / "examples").symlink_to(ROOT / "examples")
    env["PATH"] = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    return lab.dibs("-ec", "".join(blocks), program=["bash"], env=env).stdout


def test_the_commands_of_the_readme_run(idle):
    """`test_installing` runs the first block, which sets dibs up."""
    _, *blocks = blocks_of("../README.md")
    for name in ("train", "eval"):
        script = f"import os; print('{name} on', os.environ['CUDA_VISIBLE_DEVICES'])"
        (idle.work / f"{name}.py").write_text(script)
    shown = run_blocks(idle, blocks, DIBS_SIMULATE_GPUS="a100:4", BROWSER="true")
    assert "eval on" in shown
    assert "train on 0,1" in shown


def test_the_tutorial_runs(idle):
    shown = run_page(idle, "start/tutorial.md")
    assert "fitted y = 3.0x + 2.0" in shown
    assert "--gpus a100:2 is free now" in shown


def test_the_how_to_on_sharing_runs(idle):
    *borrowing, taking_back, _ = blocks_of("admin/quotas.md")  # test_pytorch runs the last
    a_readers_pause = "until dibs logs vision-4 | grep -q training; do sleep 0.1; done\n"
    shown = run_blocks(idle, [*borrowing, a_readers_pause, taking_back])
    assert "BORROWED" in shown
    assert "attempt 2 resumes after step" in shown


def test_the_how_tos_on_sweeps_dependencies_and_edits_run(idle):
    names = ("sweeps", "dependencies-and-hours", "editing-jobs", "scripts-and-output")
    pages = [blocks_of(f"guides/{name}.md") for name in names]
    assert all(pages)
    shown = run_blocks(idle, [block for blocks in pages for block in blocks])
    assert "2 of 4 completed, 2 failed" in shown
    assert "4 of 4 completed" in shown
    assert "hello, world" in shown


def test_the_how_to_on_results_and_failures_runs(idle):
    shown = run_page(idle, "guides/results-and-failures.md")
    assert "MemoryError: cannot allocate 2048 MiB" in shown
    assert "4 of 6 completed, 2 failed" in shown


def test_the_commands_on_budgets_run(idle):
    shown = run_page(idle, "admin/budgets.md")
    assert "is approved" in shown
    assert "budget.set" in shown


def test_the_reverse_proxy_passes_tokens_workers_and_streams(team, needs):
    needs(shutil.which("nginx"), "nginx")
    ada, socket = team.add_user("ada"), team.folder / "proxy.sock"
    (block,) = re.findall(r"```nginx\n(.*?)```", MANUAL, re.DOTALL)
    block = block.replace("http://127.0.0.1:8000", team.url)
    temporary = "".join(
        f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    server = f"access_log off; {temporary} server {{ listen unix:{socket}; {block} }}"
    settings = f"daemon off; master_process off; pid pid; events {{}} http {{ {server} }}"
    (team.work / "nginx.conf").write_text(settings)
    team.spawn(["nginx", "-p", team.work, "-e", "stderr", "-c", "nginx.conf"])
    eventually(socket.exists)
    proxied = {"DIBS_URL": f"unix://{socket}"}
    assert "needs a token" in team.dibs("list", env=proxied, code=1).stderr
    join(team, "w", url=proxied["DIBS_URL"])
    run = ada.popen("run", "-t", "worker", "--shell", "echo early; sleep 600", env=proxied)
    assert run.stdout.readline() == "early\n"


def test_the_reference_names_everything(shared):
    names = [f"`{name}`" for name in (*ReasonCode, *Settings.__struct_fields__)]
    paths = shared.get("/api/v1/openapi.json")["paths"]
    names += (re.sub("(?<=/dashboard)/.*", "", path) for path in paths)  # those are internal
    for path, command in every_command():
        names.append(f"dibs {' '.join(path)}")
        options = (p for p in command.params if isinstance(p, click.Option) and not p.hidden)
        names += [max(option.opts, key=len) for option in options]
    assert [name for name in names if name not in MANUAL] == []


def test_every_link_leads_somewhere():
    for page in PAGES:
        for file, heading in links_of(page):
            text = file.read_text(errors="replace")
            titles = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
            assert not heading or heading in anchors, (page.name, file, heading)


def test_the_readme_links_at_most_six_pages_and_the_index_is_one():
    linked = {file for file, _ in links_of(ROOT / "README.md")} & DOCS
    assert INDEX in linked
    assert len(linked) <= 6


def test_the_index_links_every_page():
    assert DOCS - {file for file, _ in links_of(INDEX)} == {INDEX}
