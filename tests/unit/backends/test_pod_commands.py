"""A command beside a Pod whose image has no shell."""

import asyncio

import pytest

from dibs.backends.kubernetes.streams.commands import NoProgram, PodCommand
from dibs.model.streams import Exec


@pytest.mark.parametrize(("name", "code"), [("TERM", 0), ("SEED", 127)])
def test_it_does_not_run_without_the_variables_that_were_asked_for(monkeypatch, name, code):
    async def run_without_sh(_, command, *__, **___):
        if command[0] == "sh":
            raise NoProgram("executable file not found", 500)
        return {"exit_code": 0}

    monkeypatch.setattr(PodCommand, "_run", run_without_sh)
    command = PodCommand(None, "pod", Exec(["train"], env={name: "1"}))
    assert asyncio.run(command.run(None))["exit_code"] == code
