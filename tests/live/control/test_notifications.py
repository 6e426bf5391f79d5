"""Real apprise, from a real server, to web and mail servers on loopback."""

import socket
from itertools import count

import psutil
import pytest

from dibs import Client
from tests.support.lab import GATED, eventually, is_alive
from tests.support.receivers import HANG, Hooks, Mail
from tests.support.team import team_lab
from tests.support.workers import join

NOTIFY = "/api/v1/notify"
SECRET = "s3cret-in-the-url"
NAMES = (f"ada{n}" for n in count())
CRASH = r"""
printf 'loading with %s\n' "$HF_TOKEN"
for n in 10 20 30; do printf '\r\033[32m%s%%|###   | %s/100\033[0m' $n $n; done
printf '\n\033[1;31mValueError\033[0m: <module> is `nan`\n' >&2; exit 3
"""


@pytest.fixture(scope="module")
def office(new_shared_database):
    """One server with users. Each test has its own user, and its own port to allow."""
    with team_lab(new_shared_database()) as lab:
        (lab.folder / ".netrc").write_text("machine 127.0.0.1 login server password its-own\n")
        yield lab.start(env={"HOME": lab.folder})
        assert SECRET not in lab.server_output + str(lab.get("/api/v1/audit", limit=1000))


@pytest.fixture
def ada(office, hooks):
    """A researcher who may send to `hooks`."""
    hooks.entry = allow(office, hooks.url())
    return office.add_user(next(NAMES))


@pytest.fixture
def mail():
    with Mail() as receiver:
        yield receiver


def allow(lab, pattern):
    return lab.post(f"{NOTIFY}/allowed", {"pattern": pattern})["id"]


def disallow(lab, entry):
    lab.call("DELETE", f"{NOTIFY}/allowed/{entry}")


def messages(lab, **query):
    return lab.get(f"{NOTIFY}/messages", **query)["messages"]


def tried(lab, status="waiting"):
    return eventually(lambda: [m for m in messages(lab, status=status) if m["tries"]], "a try")[0]


def trial(lab, url):
    """Why a test message was not sent, or None."""
    (result,) = lab.post(f"{NOTIFY}/test", {"url": url})["results"]
    assert SECRET not in str(result)
    return result["error"]


def refusal(lab, url):
    reply = lab.post("/api/v1/jobs", {"command": ["true"], "notify": url}, expect=(400, 403))
    assert SECRET not in reply["detail"]
    return reply["detail"]


def test_a_failure_comes_with_the_end_of_its_log_by_webhook_and_by_mail(office, ada, hooks, mail):
    allow(office, f"mailto://127.0.0.1:{mail.port}")
    flags = ("--notify", hooks.url(SECRET), "--notify", mail.url("ada"), "-n", "tränke\x1b[2J")
    flags += ("--env", "HF_TOKEN=hf_0123", "--shell", CRASH)
    job = ada.json("submit", *flags)["job_id"]
    message = hooks.one(SECRET)
    assert (message["title"], message["type"]) == (f"Job {job} (tränke\\x1b[2J) failed", "failure")
    end = "loading with $HF_TOKEN\n30%|###   | 30/100\nValueError: <module> is `nan`"
    cause = "Cause: exit code 3\nError: ValueError: <module> is `nan`"
    assert message["message"].startswith(f"{cause}\nOf {ada.name}, in queue default\n")
    assert message["message"].endswith(f"The end of the log of {job}:\n{end}")
    (letter,) = eventually(lambda: mail.taken, "the mail")
    assert (letter["to"], letter["subject"]) == ("ada@lab.test", message["title"])
    assert letter.get_content().splitlines() == message["message"].splitlines()
    assert "authorization" not in hooks.asked[0].headers  # from the server's .netrc

    assert ada.job(job)["notify"] == ["json", "mailto"]
    assert SECRET not in str([ada.job(job), messages(ada), ada.get(f"/api/cloud/jobs/{job}")])
    again = ada.post(f"/api/v1/jobs/{job}/retry", {})["job_id"]
    assert again in hooks.got(SECRET, 2)[1]["title"]
    assert "refused the recipient with 550" in trial(ada, mail.url("nobody"))


def test_a_standing_destination_from_adding_it_to_removing_it(office, ada, hooks):
    added = ada.json("notify", "add", "-", "--on", "completed", input=f"{hooks.url(SECRET)}\n")
    shown = f"json ({hooks.address})"
    assert (added["destination"], added["on"]) == (shown, ["completed"])
    assert ada.dibs("notify", "test").stdout == f"Sent to {shown}.\n"
    ada.wait(ada.submit("false"))
    ada.wait(ada.submit("true", notify="none"))

    hooks.answers[SECRET] = 404
    job = ada.submit("true")
    assert tried(ada, "failed")["tries"] == 3
    printed = ada.dibs("notify", "log").stdout + ada.dibs("notify", "list").stdout
    assert (printed.count("it answered 404 Not Found"), SECRET in printed) == (2, False)
    assert f"Job {job} (true) completed" in printed
    assert "404" in ada.dibs("notify", "test", added["id"], code=1).stderr

    del hooks.answers[SECRET]
    assert ada.dibs("notify", "retry").stdout == "Trying 1 message.\n"
    titles = [message["title"] for message in hooks.got(SECRET, 2)]
    assert titles == ["A test from dibs", f"Job {job} (true) completed"]
    assert SECRET not in ada.dibs("notify", "remove", hooks.url(SECRET), code=2).stderr
    ada.dibs("notify", "remove", added["id"])
    assert ada.get(f"{NOTIFY}/destinations")["destinations"] == []
    trail = office.get("/api/v1/audit", actor=ada.name, action="notify")["entries"]
    assert [entry["action"] for entry in trail] == ["notify.remove", "notify.add"]


def test_a_plain_web_address_and_a_chat_service_each_get_their_own_form(office, ada, hooks):
    assert trial(ada, hooks.url("plain?a=1&b=x%20y", "http")) is None
    assert (hooks.asked[0].path, hooks.one("plain")["type"]) == ("/plain?a=1&b=x+y", "info")
    chat = f"rocket://{'a' * 17}/{'b' * 48}@{hooks.address}"
    assert "no admin has allowed rocket" in refusal(ada, chat)
    allow(office, f"http://{hooks.address}/hooks")
    ada.shell("seq -f 'line %g of a log that is too long for this chat' 99; exit 1", notify=chat)
    text = hooks.one(f"hooks/{'a' * 17}/{'b' * 48}")["text"]
    assert text.endswith("line 99 of a log that is too long for this chat\n```")
    assert len(text) <= 1000


def test_only_what_is_allowed_is_reached_however_the_url_is_spelled(office, ada, hooks, mail):
    with Hooks() as other, Mail() as other_mail:
        allow(office, other.url("open"))
        allow(office, f"mailto://localhost:{other_mail.port}")
        for url in (
            other.url(SECRET),
            other.url("open-not"),
            other.url("open/%2e%2e/closed"),
            other.url("open/..;/closed"),
            other.url("open", "form"),
            f"json://{hooks.address}@{other.address}/{SECRET}",
            hooks.url(f"?port={other.port}"),
            f"json://localhost:{hooks.port}/",
            mail.url("ada"),
            f"mailto://localhost:{other_mail.port}?smtp=127.0.0.1&from=a@lab.test",
        ):
            assert "no admin has allowed" in refusal(ada, url), url
            assert "no admin has allowed" in trial(ada, url), url
        assert "the header host" in refusal(ada, hooks.url("?+Host=elsewhere"))

        hooks.answers["moved"], hooks.location = 307, other.url("closed", "http")
        for lab in (ada, office):
            assert "redirect" in trial(lab, hooks.url("moved?redirect=yes"))
        anywhere = allow(office, "json://*:*")
        for host in ("127.0.0.1", "localhost"):
            assert "not a public address" in refusal(ada, f"json://{host}:{other.port}/closed")
        disallow(office, anywhere)
        assert (other.asked, other_mail.taken, mail.taken) == ([], [], [])
        assert trial(ada, other.url("open/door")) is None
    assert ada.get("/api/v1/jobs", mine=True)["total"] == 0


def test_not_even_an_admins_url_reads_the_servers_files(office, hooks, mail):
    template = office.work / "template.json"
    template.write_text('{"text": "private"}')
    for url in (
        f"workflow://{hooks.address}/abc/def?template={template}",
        f"workflow://{hooks.address}/abc/def?x=1;%54emplate={template}.missing",
        f"{mail.url('ada')}&pgp=encrypt&pgppub={template}",
    ):
        assert "may not use the server's files" in refusal(office, url)
    assert (hooks.asked, mail.taken) == ([], [])


def test_a_bad_destination_is_refused_with_the_cause(office, hooks):
    for url, cause in [
        (SECRET, "is a URL"),
        (f"{hooks.url(SECRET)} {hooks.url()}", "one URL"),
        (hooks.url(SECRET * 300), "at most 4096"),
        (hooks.url(SECRET, "jsno"), "knows no service"),
        (hooks.url(f"?method={SECRET}"), "cannot use this json URL"),
        ([hooks.url(str(n)) for n in range(6)], "at most 5"),
        (["none", hooks.url()], "none cannot go with"),
    ]:
        assert cause in refusal(office, url)
    form = {"url": hooks.url(), "on": ["faild"]}
    assert "mean 'failed'" in office.post(f"{NOTIFY}/destinations", form, expect=400)["detail"]
    assert hooks.asked == []


def test_the_allow_list_is_checked_again_as_a_message_is_sent(office, ada, hooks):
    job = ada.gated(gate=ada.name, notify=hooks.url("own"))
    office.post(f"{NOTIFY}/destinations", {"url": hooks.url("given"), "user": ada.name})
    office.dibs("notify", "disallow", hooks.entry)
    assert hooks.address not in ada.dibs("notify", "allowed").stdout
    ada.open_gate(ada.name)
    assert job in hooks.one("given")["title"]
    assert "no admin has allowed" in tried(ada, "failed")["error"]
    assert len(hooks.asked) == 1
    assert "takes an admin" in ada.get(f"{NOTIFY}/messages", 403, everyone=True)["detail"]
    assert ada.dibs("notify", "clear").stdout == "Dropped 1 message.\n"
    whole = office.dibs("notify", "allow", f"slack://T0/B0/{SECRET}", code=1).stderr
    assert "allow slack:// alone" in whole
    assert "/***" in office.dibs("notify", "allow", hooks.url(SECRET)).stdout


def test_the_log_of_a_gangs_failed_rank_comes_from_its_worker(office, ada, hooks):
    worker = join(office, "w", gpus="a100:1")
    script = '[ "$NODE_RANK" = 0 ] && exec sleep 600; echo "rank $NODE_RANK gave out"; exit 1'
    ada.shell(script, nodes=2, target="worker", notify=hooks.url("gang"))
    assert hooks.one("gang")["message"].endswith(":\nrank 1 gave out")
    worker.kill()


def test_an_endpoint_that_is_down_is_tried_again_by_itself(office, ada, hooks):
    hooks.answers["flaky"] = 503
    job = Client(ada.url, token=ada.token).submit(["true"], cwd="/", notify=hooks.url("flaky")).id
    assert tried(ada)["error"] == "it answered 503 Service Unavailable"
    del hooks.answers["flaky"]
    assert job in hooks.one("flaky")["title"]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        for url in (f"json://127.0.0.1:{port}/{SECRET}", f"mailto://u:{SECRET}@127.0.0.1:{port}"):
            assert trial(office, f"{url}?from=a@lab.test") == "connection refused"
    assert trial(office, hooks.url(SECRET, "https")) == "TLS could not be set up"


def test_many_addresses_on_a_hanging_host_leave_room_for_another(office, ada, hooks):
    with Hooks() as dead:
        allow(office, dead.url())
        dead.answers["stuck"] = HANG
        for first in range(0, 35, 5):
            urls = [dead.url(f"stuck?-n={n}") for n in range(first, first + 5)]
            ada.wait(ada.submit("true", notify=urls))
        ada.submit("true", notify=hooks.url("alive"))
        hooks.one("alive")
        assert eventually(lambda: len(dead.asked) >= 8 and len(dead.asked)) == 8
        assert ada.call("DELETE", f"{NOTIFY}/messages")["count"] >= 35


@pytest.mark.both_databases
def test_a_hanging_endpoint_delays_nothing_and_a_killed_server_loses_nothing(lab, hooks):
    """It is a personal server, so nothing had to be allowed."""
    hooks.answers["stuck"] = HANG
    both = [hooks.url("stuck"), hooks.url("quick")]
    jobs = [lab.wait(lab.submit("true", notify=both))["job_id"] for _ in range(2)]
    hooks.got("quick", 2)
    eventually(lambda: len(messages(lab, status="sent")) == 2)
    unseen = lab.submit("sh", "-c", GATED, "gate", 1, notify=both)
    lab.wait(unseen, "running")
    eventually(lambda: len(hooks.asked) == 3)
    children = psutil.Process(lab.server.pid).children(recursive=True)
    senders = [child.pid for child in children if is_sender(child)]
    lab.kill()
    assert len(senders) >= 2
    eventually(lambda: not any(map(is_alive, senders)), "the senders to go", timeout=15)

    lab.open_gate()
    del hooks.answers["stuck"]
    lab.start()
    for path in ("stuck", "quick"):
        assert [message["title"].split()[1] for message in hooks.got(path, 3)] == [*jobs, unseen]
    hooks.answers["stuck"], asked = HANG, len(hooks.asked)
    lab.submit("true", notify=hooks.url("stuck"))
    eventually(lambda: len(hooks.asked) > asked)
    lab.server.terminate()
    assert lab.server.wait(15) == 0  # the endpoint is given 20 s


def is_sender(process):
    try:
        return "dibs.notify.helper_process" in process.cmdline()
    except psutil.Error:
        return False


def test_a_proxy_is_used_and_apprise_is_missed_only_until_it_is_installed(idle_team, hooks):
    missing = idle_team.work / "apprise.py"
    missing.write_text("raise ModuleNotFoundError")
    with Hooks() as proxy:
        env = {"PYTHONPATH": idle_team.work, "http_proxy": proxy.url(scheme="http")}
        lab = idle_team.start(env=env | {"no_proxy": None, "NO_PROXY": None})
        assert "install the extra dibs-queue[notify]" in refusal(lab, hooks.url())
        lab.output(lab.submit("true"))
        missing.unlink()
        ada = lab.add_user("ada")
        assert "no admin has allowed" in trial(ada, hooks.url("in"))
        allow(lab, hooks.url("in"))
        assert trial(ada, hooks.url("in")) is None
        assert ([each.path for each in proxy.asked], hooks.asked) == ([hooks.url("in", "http")], [])
