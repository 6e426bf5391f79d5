"""Admits and audits the streams that enter a job: an attach, and an exec."""

import shlex

from dibs.control.drafting.launch_checks import check_command, check_env
from dibs.control.services.streams.call import StreamCall
from dibs.model.errors import Invalid, not_interactive
from dibs.model.streams import Attach, Exec

_LONGEST_AUDITED = 200


async def attach(call: StreamCall, request: Attach) -> None:
    job = call.job
    if not job.spec.interactive:
        raise not_interactive(job.id)
    if call.opening.rank:
        raise Invalid("only rank 0 has a job's input; `dibs exec -i --rank N` enters the others")
    ref = call.running_replica()
    await call.audit("job.attach", f"to its {'terminal' if job.spec.terminal else 'input'}")
    await call.relay(ref, request)


async def execute(call: StreamCall, request: Exec) -> None:
    ref = call.running_replica()
    call.require_account(ref)
    check_command(request.command)
    check_env("env", request.env)
    if request.shell and request.command[1:2] != ["-c"]:
        raise Invalid('with shell, the command is like ["sh", "-c", LINE]')
    line = shlex.join(word[:_LONGEST_AUDITED] for word in request.command[:_LONGEST_AUDITED])
    shown = line if len(line) <= _LONGEST_AUDITED else f"{line[:_LONGEST_AUDITED]}..."
    await call.audit("job.exec", f"on {ref.node}, {shown}")
    await call.relay(ref, request)
