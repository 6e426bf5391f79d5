"""What a command says when it is interrupted, loses its server, or is overtaken by its jobs."""

import signal

from click.testing import CliRunner

from dibs.cli.jobs.show import why
from dibs.client import groups


def unanswered(lab, *args, **options):
    """Returns a command whose first request has been sent to a server that is suspended."""
    lab.server.send_signal(signal.SIGSTOP)
    command = lab.popen(*args, **options)
    assert "waiting for the server" in command.stderr.readline()
    return command


def test_ctrl_c_says_that_a_change_which_was_sent_is_not_taken_back(shared):
    job = shared.submit("true", hold=True)
    try:
        commands = [unanswered(shared, "cancel", job), unanswered(shared, "list")]
        for command in commands:
            command.send_signal(signal.SIGINT)
        change, reading = [(each.communicate()[1], each.returncode) for each in commands]
    finally:
        shared.server.send_signal(signal.SIGCONT)
    assert "Ctrl-C does not take back the request" in change[0]
    assert (change[1], reading) == (130, ("", 130))


def test_a_change_whose_server_dies_says_that_it_may_have_been_made(lab):
    named = {"DIBS_URL": f"unix://{lab.home}/dibs.sock"}
    sent = unanswered(lab, "cancel", "--all", env=named)
    lab.kill()
    assert "the request was sent, and may have taken effect" in sent.communicate()[1]
    never_sent = lab.dibs("cancel", "--all", env=named, code=1).stderr
    assert "cannot reach the server" in never_sent
    assert "was sent" not in never_sent


def test_why_explains_a_sweep_whose_next_job_moves_on_meanwhile(shared, monkeypatch):
    made = shared.json("submit", "--array", "1-3", "--hold", "--", "true")

    def overtaken(*args, find=groups.find):
        found = find(*args)
        shared.cancel(found["foremost"]["job_id"])
        return found

    monkeypatch.setattr(groups, "find", overtaken)
    monkeypatch.setenv("DIBS_URL", f"unix://{shared.home}/dibs.sock")
    said = CliRunner().invoke(why, [made["group_id"]], catch_exceptions=False).output
    assert f"it is held.\nTo start it: dibs release {made['group_id']}\n" in said


def test_the_way_to_start_a_held_sweep_releases_all_of_it(shared):
    submitted = shared.dibs("submit", "--array", "1-3", "--hold", "--", "true").stdout
    group = submitted.split()[0]
    for said in (submitted, shared.dibs("edit", group, "--retries", "1").stdout):
        assert f"To start it: dibs release {group}\n" in said
    one = shared.json("list", group)[1]["job_id"]
    assert f"dibs release {one}\n" in shared.dibs("edit", one, "--retries", "2").stdout
