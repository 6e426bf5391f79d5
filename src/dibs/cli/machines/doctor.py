"""`dibs doctor`, which prints what `dibs.doctor` finds."""

import click

from dibs.cli.common import examples, format_option
from dibs.cli.output import print_json, print_table


@click.command()
@format_option()
@click.pass_context
@examples("dibs doctor")
def doctor(context: click.Context, as_json: bool) -> None:
    """Check the driver, disk, permissions, clock and server, and say how to mend each.

    It starts no server. It exits 1 if a check fails, and 0 if it only warns.
    """
    from dibs.doctor.examine import examine

    found = examine()
    sound = all(finding.status != "fail" for _, finding in found)
    if as_json:
        print_json({"ok": sound, "checks": [{"check": name, **f._asdict()} for name, f in found]})
    else:
        rows: list[tuple[str, str, str]] = []
        for name, finding in found:
            rows.append((name, finding.status, finding.message))
            if finding.remedy:
                rows.append(("", "", f"To mend it: {finding.remedy}"))
        print_table(("CHECK", "STATUS", "FINDING"), rows, wrapped="FINDING")
    context.exit(0 if sound else 1)
