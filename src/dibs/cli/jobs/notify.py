"""`dibs notify`: destinations, messages and the allow-list."""

from typing import Any

import click

from dibs.cli.common import TEXT, connect, examples, format_option, read_id, read_input, stacked
from dibs.cli.output import line, local_time, print_json, print_result, print_table
from dibs.model.errors import DibsError
from dibs.model.text import plural

_DESTINATIONS = "/api/v1/notify/destinations"
_MESSAGES = "/api/v1/notify/messages"
_ALLOWED = "/api/v1/notify/allowed"

_user_option = click.option("--user", type=TEXT, help="Someone else's. For admins.")
_whose_options = stacked(
    _user_option, click.option("--all", "everyone", is_flag=True, help="Everyone's. For admins.")
)


@click.group()
def notify() -> None:
    """Get a message when a job ends, fails, is evicted or needs approval.

    \b
    Example:
      dibs notify add https://hooks.example.org/TOKEN
      dibs notify test
    """


@notify.command()
@click.argument("url", type=TEXT)
@click.option(
    "--on",
    metavar="TOPIC,...",
    type=TEXT,
    multiple=True,
    help="Only these of completed, failed, cancelled, evicted, approval, unwatched and warning.",
)
@_user_option
@format_option()
@examples("dibs notify add ntfys://ntfy.example.org/ada --on failed,approval")
def add(url: str, on: tuple[str, ...], user: str | None, as_json: bool) -> None:
    """Add a destination for all your jobs. With - for URL, it is read from standard input."""
    form = {"url": _read(url), "on": list(on), "user": user}
    added = connect().call("POST", _DESTINATIONS, form)
    news = f"Added destination {added['id']}, {added['destination']}, for: {', '.join(added['on'])}"
    print_result(added, as_json, f"{news}. Try it: dibs notify test {added['id']}")


@notify.command("list")
@_whose_options
@format_option()
@examples("dibs notify list")
def list_destinations(as_json: bool, **whose: Any) -> None:
    """List your destinations, without their secrets."""
    found = connect().get(_DESTINATIONS, **whose)["destinations"]
    if as_json:
        return print_json(found)
    if not found:
        return line("No destinations yet. Try: dibs notify add URL")
    rows = [(d["id"], d["user"], d["destination"], ",".join(d["on"]), d["error"]) for d in found]
    headings = ("ID", "USER", "DESTINATION", "ON", "TROUBLE")
    return print_table(headings, rows, elastic=("ON",), wrapped="TROUBLE")


@notify.command()
@click.argument("number", metavar="ID")
@format_option()
@examples("dibs notify remove 2")
def remove(number: str, as_json: bool) -> None:
    """Remove a destination, and drop what was still to go there."""
    done = connect().call("DELETE", f"{_DESTINATIONS}/{_id(number, 'list')}")
    print_result(done, as_json, f"Removed destination {number}.")


@notify.command()
@click.argument("which", metavar="[ID|URL]", type=TEXT, required=False)
@format_option()
@examples("dibs notify test")
def test(which: str | None, as_json: bool) -> None:
    """Send a test message now, to all your destinations or to one, and say how it went."""
    form: dict[str, object] = {}
    if which is not None:
        form = {"destination_id": _id(which, "list")} if which.isdigit() else {"url": _read(which)}
    results = connect().call("POST", "/api/v1/notify/test", form)["results"]
    if as_json:
        print_json(results)
    else:
        for destination in (each["destination"] for each in results if each["sent"]):
            line(f"Sent to {destination}.")
    if failures := [f"{r['destination']}: {r['error']}" for r in results if not r["sent"]]:
        raise DibsError(f"not sent to {'; nor to '.join(failures)}")


@notify.command()
@click.option(
    "--status", type=click.Choice(["waiting", "sent", "failed"]), help="Only those that are so."
)
@_whose_options
@format_option()
@examples("dibs notify log --status failed")
def log(as_json: bool, **wanted: Any) -> None:
    """List recent messages, newest first, and why any could not be delivered."""
    found = connect().get(_MESSAGES, **wanted)["messages"]
    if as_json:
        return print_json(found)
    if not found:
        return line("No such messages." if wanted["status"] else "No messages yet.")
    keys = ("user", "status", "tries", "destination", "title", "error")
    rows = [(local_time(each["created_at"]), *(each[key] for key in keys)) for each in found]
    headings = ("TIME", "USER", "STATUS", "TRIES", "DESTINATION", "MESSAGE", "WHY")
    return print_table(headings, rows, elastic=("DESTINATION", "MESSAGE"), wrapped="WHY")


@notify.command()
@_whose_options
@format_option()
@examples("dibs notify retry")
def retry(as_json: bool, **whose: Any) -> None:
    """Try your undelivered messages again now, also those that were given up."""
    done = connect().call("POST", f"{_MESSAGES}/retry", query=whose)
    return print_json(done) if as_json else _tell_count("Trying", done)


@notify.command()
@_whose_options
@format_option()
@examples("dibs notify clear")
def clear(as_json: bool, **whose: Any) -> None:
    """Drop your undelivered messages."""
    done = connect().call("DELETE", _MESSAGES, query=whose)
    return print_json(done) if as_json else _tell_count("Dropped", done)


@notify.command()
@click.argument("pattern", type=TEXT)
@format_option()
def allow(pattern: str, as_json: bool) -> None:
    """Let everyone send to SCHEME://, or to SCHEME://HOST[:PORT][/PATH]. For admins.

    \b
    Example:
      dibs notify allow slack://
      dibs notify allow mailto://smtp.example.org
    """
    entry = connect().call("POST", _ALLOWED, {"pattern": _read(pattern)})
    print_result(entry, as_json, f"Allowed {entry['pattern']}, as entry {entry['id']}.")


@notify.command()
@format_option()
@examples("dibs notify allowed")
def allowed(as_json: bool) -> None:
    """List where messages may go. Admins may send anywhere."""
    entries = connect().get(_ALLOWED)["allowed"]
    if as_json:
        return print_json(entries)
    if not entries:
        return line("Only admins can get messages so far. One can try: dibs notify allow slack://")
    return print_table(("ID", "PATTERN"), [(entry["id"], entry["pattern"]) for entry in entries])


@notify.command()
@click.argument("number", metavar="ID")
@format_option()
@examples("dibs notify disallow 1")
def disallow(number: str, as_json: bool) -> None:
    """Take an entry off the allow-list, also for messages that wait. For admins."""
    done = connect().call("DELETE", f"{_ALLOWED}/{_id(number, 'allowed')}")
    print_result(done, as_json, f"Removed entry {number}.")


def _tell_count(verb: str, done: dict[str, int]) -> None:
    line(f"{verb} {plural(done['count'], 'message')}.")
    if left := done.get("others_left"):
        line(f"Left {plural(left, 'message')} of other people: add --all, or --user NAME.")


def _read(url: str) -> str:
    return read_input(url)[0] if url == "-" else url


def _id(given: str, command: str) -> int:
    return read_id(given, f"give the ID that `dibs notify {command}` shows")
