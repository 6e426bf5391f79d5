"""All the checks, in the order in which they are shown."""

from dibs.doctor.check import Finding, fail_as, read_setup
from dibs.doctor.clock import check_clock
from dibs.doctor.driver import check_driver
from dibs.doctor.files import check_disk, check_permissions
from dibs.doctor.server import ServerCheck
from dibs.home import find_home
from dibs.model.errors import Invalid


def examine() -> list[tuple[str, Finding]]:
    """Runs every check, and returns each finding with the name of its check."""
    try:
        home = find_home()
    except Invalid as error:  # and the other checks have nowhere to look
        return [("permissions", fail_as(error))]
    (setup, of_options), server = read_setup(home), ServerCheck()
    of_server = server.run()
    checks = {
        "options": [of_options],
        "driver": check_driver(setup),
        "disk": check_disk(setup),
        "permissions": check_permissions(setup),
        "clock": check_clock(setup, server.clock_ahead),
        "server": of_server,
    }
    return [(name, finding) for name, findings in checks.items() for finding in findings]
