"""The clients of a keeper's console."""

import socket
from contextlib import ExitStack, closing

from dibs.node.keeper.access import wire
from dibs.node.keeper.access.console import Console
from dibs.node.keeper.access.job_input import JobInput


def test_a_client_that_returns_cannot_add_to_the_input_that_another_has_begun():
    with ExitStack() as stack:
        console = stack.enter_context(closing(Console(JobInput(None, None), 0, None, print)))

        def attach(source):
            ours, theirs = socket.socketpair()
            console.attach(caller := wire.Caller(theirs), {"source": source})
            return caller, stack.enter_context(ours).recv(1)[0]

        first, answer = attach("first")
        first.is_gone = True
        console.serve({})
        assert [answer, attach("second")[1]] == [wire.CONTROL] * 2
        assert attach("first")[1] == wire.REFUSAL
