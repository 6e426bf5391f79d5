"""Tasks can be finished in the browser, what matters is in view, and one can find one's way."""

import ast
import pwd
import re
import shlex
from pathlib import Path

import pytest
from playwright.sync_api import expect

import dibs
from tests.support.lab import eventually
from tests.support.web.pages import audit, press, row, send_form, shows, toasts
from tests.support.web.queues import GPU, apply_queue, manifest

pytestmark = pytest.mark.sqlite_only  # test_dashboard_routes.py has the queries

LAPTOP, PHONE = {"width": 1366, "height": 657}, {"width": 360, "height": 740}
CLIPBOARD = {"permissions": ["clipboard-read", "clipboard-write"]}
IMPORT = "(await import(new URL('{}', document.querySelector('script').src)))"


@pytest.fixture(autouse=True)
def without_quotas(lab):
    for queue in lab.get("/api/v1/queues")["queues"]:
        if "deserved" in queue["spec"]:
            apply_queue(lab, queue["name"])


def field(page, name):
    return page.get_by_role("dialog").locator(f"[name={name}]")


def copied(page, what):
    press(page, f"Copy {what}")
    expect(page.locator("[data-result=Copied]").last).to_be_visible()
    return page.evaluate("navigator.clipboard.readText()")


def offered(page, name):
    return row(page, name).first.get_by_role("button").all_inner_texts()


def test_gpus_are_split_between_teams_by_a_form_or_its_yaml(lab, new_tab):
    uli = lab.add_user("uli", team="Über_Speech")
    apply_queue(lab, "vision", capability={"cpu": 1}, weight=3)
    page = (tab := new_tab(lab.admin)).go("queues")
    shows(page, "The jobs of Über_Speech go to default")
    colour = row(page, "vision").locator(".swatch").get_attribute("style")
    press(page, "Give each a share")
    shows(page, "These teams deserve 2 of 2")
    page.get_by_label("Guarantee: vision").fill("2")
    press(page, "Apply")
    expect(page.get_by_role("alert")).to_have_text(
        re.compile("^Queue 'vision': its guarantee of 2")
    )
    tab.forgive("status of 400")
    page.get_by_label("Guarantee: vision").fill("0.5")
    press(page, "Preview")
    shows(page, "Queue uber-speech would be created")
    audit(page)
    press(page, "Apply")
    expect(page.get_by_role("dialog")).to_have_count(0)
    expect(row(page, "uber-speech")).to_contain_text("takes the jobs of Über_Speech")
    spec = lab.get("/api/v1/queues/vision")["spec"]
    assert (spec["deserved"], spec["guarantee"]) == ({GPU: "1"}, {"resource": {GPU: "500m"}})
    assert (spec["capability"], spec["weight"]) == ({"cpu": "1"}, 3)
    assert [lab.job(each.submit("true"))["queue"] for each in (lab.ada, uli)] == [
        "vision",
        "uber-speech",
    ]
    assert row(page, "vision").locator(".swatch").get_attribute("style") == colour

    press(page, "Split GPUs")
    expect(page.get_by_label("Guarantee: vision")).to_have_value("0.5")
    page.get_by_label("At most: vision").fill("2")
    press(page, "Edit as YAML")
    lines = page.get_by_label("Manifest").input_value().split("\n")
    assert f"    {GPU}: 2" in lines
    wrong = lines.index("  weight: 3")
    page.get_by_label("Manifest").fill("\n".join(lines).replace("weight: 3", "wieght: 3"))
    press(page, "Preview")
    expect(page.get_by_role("alert")).to_contain_text(f"line {wrong + 1}")
    expect(page.locator(".gutter .blamed")).to_have_text(str(wrong + 1))
    expect(page.locator(".gutter .blamed")).to_be_in_viewport()
    press(page, "Cancel")

    press(tab.go("admin/users"), "Edit team vision")
    field(page, "queue").select_option("default")
    press(page, "Save")
    shows(page, "The jobs of team vision now go to queue default")
    assert lab.job(lab.ada.submit("true"))["queue"] == "default"


def test_a_worker_says_which_jobs_it_takes_and_can_be_removed_with_its_jobs(lab, new_tab):
    page = (tab := new_tab(lab.admin, viewport=PHONE, **CLIPBOARD)).go("admin/nodes")
    send_form(page, "Add a worker", "Add", name="attic")
    shows(page, "it takes no ordinary job")
    field(page, "shared_fs").check()
    field(page, "trust").fill("ada, uli")
    assert copied(page, "the line").endswith(" --persistent --shared-fs --trust ada,uli")
    field(page, "shared_fs").uncheck()
    field(page, "trust").fill("all")
    box = page.get_by_label("Shown only now")
    assert box.evaluate("(box) => box.scrollHeight <= box.clientHeight + 1")
    audit(page)
    words = shlex.split(copied(page, "the line"))[1:]
    press(page, "Done")
    agent = lab.popen(*words, "--simulate-gpus", "a100:2", env={"DIBS_HOME": lab.folder / "attic"})
    expect(row(page, "attic")).to_contain_text("started without --shared-fs")

    lab.gated("never", gpus=2, queue="default")
    job = lab.ada.gated("lost", gpus=1, name="stuck", queue="default")
    assert "attic has room, but takes only jobs" in lab.dibs("why", job).stdout
    note = tab.go(f"jobs/{job}").locator(".note")
    expect(note).to_contain_text("“Where: A worker” sends it there")
    expect(note).to_contain_text("When it will start is not known")
    press(page, "Edit stuck")
    page.get_by_text("Resources and more").click()
    assert field(page, "target").locator("option").count() == 3  # no cluster, and no cloud
    page.get_by_label("Where").select_option(label="A worker")
    press(page, "Save")
    assert lab.wait(job, "running")["nodes"] == ["attic"]

    press(tab.go("admin/nodes"), "Remove attic")
    shows(page, "It runs 1 job")
    press(page, "Go back")
    agent.kill()
    expect(row(page, "attic")).to_contain_text("Connecting")
    press(page, "Remove attic")
    shows(page, "It is away, and may still run 1 job")
    page.get_by_label("Remove it by force").check()
    press(page, "Yes, remove")
    expect(row(page, "attic")).to_have_count(0)
    assert lab.status(job) == "pending"
    lab.open_gate("lost")
    agent.wait()


def test_rules_are_edited_and_ordered(lab, new_tab):
    def names():
        return [rule["name"] for rule in lab.get("/api/v1/approval-rules")["rules"]]

    for name, dollars in {"one": 10, "two": 20, "three": 30}.items():
        lab.rule("cost_exceeds", dollars, name=name, required_approver_level="lead")
    page = (tab := new_tab(lab.admin)).go("admin/approvals")
    expect(page.get_by_role("button", name="Move one up")).to_be_disabled()
    for move, order in {"three up": "one three two", "one down": "three one two"}.items():
        press(page, f"Move {move}")
        eventually(lambda order=order: names() == order.split())
    press(page, "Edit two")
    field(page, "threshold").fill("a lot")
    press(page, "Save")
    expect(page.get_by_role("alert")).to_contain_text("of “Its cost in dollars is above” must be")
    expect(field(page, "threshold")).to_have_attribute("aria-invalid", "true")
    tab.forgive("status of 400")
    field(page, "threshold").fill("25")
    field(page, "exempt").select_option(label="Leads and admins")
    press(page, "Save")
    expect(row(page, "two")).to_contain_text("is above 25; exempts admin, lead")


def test_a_researcher_makes_a_token_and_fills_in_forms_as_their_hints_say(lab, new_tab):
    page = (tab := new_tab(lab.ada, **CLIPBOARD)).go("admin/tokens")
    send_form(page, "New token", "Make it", name="laptop")
    assert lab.holding(copied(page, "the token")).get("/api/v1/me")["name"] == "ada"
    page.go_back()
    expect(page.get_by_role("dialog")).to_have_count(0)

    press(tab.go("jobs"), "Submit a job")
    field(page, "shell").fill("sleep 600 # {port}")
    field(page, "name").fill("later")
    page.get_by_text("Resources and more").click()
    field(page, "port").check()
    page.get_by_text("When", exact=True).click()
    field(page, "window").fill("22:00-22:01")
    refusals = {"cwd": "“Directory” must be an absolute path", "at": "“Not before”: 'soon'"}
    for (name, refusal), right in zip(refusals.items(), ("~", "+1h"), strict=True):
        field(page, name).fill("soon")
        press(page, "Submit")
        expect(page.get_by_role("alert")).to_contain_text(refusal)
        expect(field(page, name)).to_be_in_viewport()
        field(page, name).fill(right)
    tab.forgive("status of 400")
    press(page, "Submit")
    page.get_by_role("link", name="Open").click()
    job = lab.job(tab.settle().url.rpartition("/")[2])
    assert job["cwd"] in (pwd.getpwnam("nobody").pw_dir, str(Path.home()), lab.env.get("HOME"))
    lab.ada.call("PATCH", f"/api/v1/jobs/{job['job_id']}", {"cwd": "/"})
    send_form(page, "Edit later", "Save", at="none", window="None")
    assert copied(page, "the forward command") == f"dibs forward {job['job_id']}"

    lab.ada.cancel(job["job_id"])
    press(page, "Run with changes later")
    page.get_by_text("Resources and more").click()
    field(page, "memory").fill("1Gi")
    press(page, "Run")
    shows(page, "Retried “later” as")
    again = lab.job("later")
    assert (again["retry_of"], again["request"]["resources"]) == (job["job_id"], {"memory": "1Gi"})


def test_a_job_is_found_by_its_number_requeued_and_run_again_once_it_has_completed(lab, new_tab):
    page = (tab := new_tab(lab.ada)).go("jobs")
    press(page, "Submit a job")
    page.get_by_text("Resources and more").click()
    typed = {"shell": "echo $WORD; until [ -e over ]; do sleep 0.1; done", "name": "encore"}
    typed |= {"cwd": str(lab.work), "env": "WORD=first", "output": "{number}.out"}
    for name, text in typed.items():
        field(page, name).fill(text)
    press(page, "Submit")
    shows(page, "Submitted")
    job = lab.wait("encore", "running")
    page.get_by_role("searchbox").fill(f"#{job['number']}")
    expect(page.locator("tbody .what")).to_have_text([f"encore{job['job_id']}#{job['number']}ada"])
    page.get_by_role("link", name="encore").click()
    shows(page, f"Writes to{lab.work}/{job['number']}.out")
    expect(page.get_by_role("log")).to_have_text("first")
    send_form(page, "Requeue encore", "Yes, requeue")
    expect(row(page, "No. 2")).to_contain_text("Running")
    lab.open_gate("over")
    press(page, "Run again encore")
    shows(page, re.compile("gets plain variables.*Give these again, one a line: WORD"))
    audit(page)
    field(page, "env").fill("WORD=second")
    press(page, "Run")
    shows(page, "It runs with a plain environment")
    shows(page, re.compile("Retried as [0-9a-f]{8}, which completed"))
    assert (lab.work / f"{lab.job('encore')['number']}.out").read_text() == "second\n"

    lab.wait(scripted := lab.ada.submit("sh", "{script}", script="true"))
    shows(tab.go(f"jobs/{scripted}"), f"from a terminal:dibs retry {scripted} --script FILE")
    expect(page.get_by_role("button", name="Run again")).to_have_count(0)
    shows(new_tab(lab.admin).go(f"jobs/{job['job_id']}"), "so only ada can")


def test_the_form_reads_a_sweep_as_a_terminal_does(lab, new_tab):
    page = (tab := new_tab(lab.ada)).go("jobs")
    press(page, "Submit a job")
    field(page, "shell").fill("echo {seed} {layers}")
    page.get_by_text("Sweep or array").click()
    field(page, "sweep").fill("seed=0.1..0.5")
    press(page, "Submit")
    expect(page.get_by_role("alert")).to_contain_text("“Sweep”: '0.1..0.5' is not a range")
    tab.forgive("status of 400")
    field(page, "sweep").fill("seed = 1..2\nlayers=[1, 2], [3]")
    press(page, "Submit")
    shows(page, "Submitted 4 jobs")
    values = {tuple(job["values"].values()) for job in lab.get("/api/v1/jobs", limit=4)["jobs"]}
    assert values == {(seed, layers) for seed in "12" for layers in ("[1, 2]", "[3]")}


def test_only_actions_and_choices_that_can_succeed_are_offered(lab, new_tab):
    for name, spec in {"upper": {}, "lower": {"parent": "upper"}}.items():
        apply_queue(lab, name, **spec)
    for name in ("upper", "default"):
        lab.post(f"/api/v1/queues/{name}/close")
    page = (tab := new_tab(lab.admin)).go("queues")
    actions = {name: offered(page, name) for name in ("root", "default", "upper", "lower")}
    press(tab.go("jobs"), "Submit a job")
    queues = field(page, "queue").locator("option").all_inner_texts()
    lab.post("/api/v1/queues/default/open")
    assert actions == {
        "root": ["Edit"],
        "default": ["Open", "Edit"],
        "upper": ["Open", "Edit"],
        "lower": ["Delete", "Edit"],
    }
    assert not {"default", "lower"} & set(queues)
    tab.go("admin/limits")
    assert page.locator("output").evaluate_all("(all) => all.map(({id}) => id)") == [
        "trusted_users"
    ]


def texts_in(folder):
    """Yields the strings in the source that are no docstrings, with `x` for what is filled in."""
    for path in (Path(dibs.__file__).parent / folder).rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        inner = {
            id(part) for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values
        }
        inner |= {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
        for node in (node for node in nodes if id(node) not in inner):
            if isinstance(node, ast.JoinedStr):
                yield "".join(p.value if isinstance(p, ast.Constant) else "x" for p in node.values)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value


def test_no_message_sends_people_to_a_command_that_the_page_can_stand_in_for(lab, new_tab):
    in_page = (
        "list|show|why|cancel|requeue|release|edit|discard|limits|queue|node|team|token|budget"
    )
    command = re.compile(rf"(`|^|: |\()dibs ({in_page}|approval|user (?!import))\b")
    # Those who read the others are not in a browser: they are signing in, or are sent a message.
    folders = "jobs", "nodes", "people", "policy", "queues", "execution", "drafting"
    texts = [*texts_in("scheduler"), *(t for each in folders for t in texts_in(f"control/{each}"))]
    messages = [text for text in texts if command.search(text)]
    assert len(messages) > 30
    reword = f"async (all) => all.map({IMPORT.format('parts/wording.js')}.inPageWords)"
    page = new_tab(lab.ada).page
    assert [text for text in page.evaluate(reword, messages) if command.search(text)] == []
    quoted = "there's no queue '--gpus 1 `dibs list`'"
    assert page.evaluate(reword, [f"{quoted}; --gpus 1 asks"]) == [f"{quoted}; “GPUs: 1” asks"]


def test_a_previews_evictions_are_in_view_beside_apply_and_a_shared_card_lists_its_jobs(
    lab, new_tab
):
    apply_queue(lab, "owed", deserved={GPU: 0})
    names = [f"a-borrower-with-a-long-name-{n}" for n in range(3)]
    jobs = [lab.ada.gated("never", gpus=0.5, name=name, queue="default") for name in names]
    lab.gated(gpus=2, queue="owed")
    page = (tab := new_tab(lab.admin)).go("")
    shared = page.locator(".sharing li")
    expect(shared.first).to_contain_text(re.compile(f"{names[0]} 0.5, ada{names[1]} 0.5, ada"))
    drawn = """(part) => parseFloat(getComputedStyle(part, "::after").height)"""
    words, part = (page.locator(f".gpu.shared .{kind}").first for kind in ("under", "part"))
    words_end, part_end = (
        box["y"] + box["height"] for box in (words.bounding_box(), part.bounding_box())
    )
    assert words_end <= part_end - part.evaluate(drawn)
    expect(tab.go(f"jobs/{jobs[0]}").locator("main")).to_contain_text(f"Shares with{names[1]}")

    press(tab.go("queues"), "Edit owed")
    page.get_by_label("Manifest").fill(manifest("owed", deserved={GPU: 2}))
    press(page, "Preview")
    for size in (LAPTOP, PHONE):
        page.set_viewport_size(size)
        for victim in names:
            expect(page.locator(".effect li", has_text=victim)).to_be_in_viewport(ratio=1)
        expect(page.get_by_role("button", name="Apply")).to_be_in_viewport(ratio=1)


def test_limits_and_maintenance_say_what_they_bring_about(lab, new_tab):
    page = (tab := new_tab(lab.admin)).go("admin/limits")
    for limit in ("7d", "3d"):
        page.get_by_label("Longest time limit").fill(limit)
        page.keyboard.press("Enter")
        expect(toasts(page).last).to_contain_text(f"states no time limit gets the longest, {limit}")
    shows(tab.go(f"jobs/{lab.ada.submit('true', target='worker')}"), "3d, by default")
    press(tab.go("admin/limits").locator(".setting", has_text="Longest time limit"), "Reset")
    shows(page, "Reset max_time_limit to none")
    # As the first release recorded them.
    lab.sql("UPDATE audit SET detail = 'none -> 604800' WHERE detail = 'none -> 7d'")
    older = "detail = '-1 -> 3', action = 'setting.set', target = 'cpu_job_max_concurrent'"
    lab.sql(f"UPDATE audit SET {older} WHERE detail = '3d -> none'")
    lab.limits(max_unfetched="50GB")
    for amount in (1, 0.5):
        apply_queue(lab, "audited", deserved={GPU: amount})
    details = tab.go("admin/audit").locator("[data-label=Detail]").all_inner_texts()
    assert details[:2] == [f"deserved {GPU} 1 → 500m", f"deserved {GPU} 1"]
    assert details[2:6] == ["1Ti → 50G", "the core count → 3", "7d → 3d", "none → 7d"]

    send_form(tab.go("admin/nodes"), "Plan maintenance", "Plan it", at="+2h", reason="new fans")
    shows(tab.go(""), re.compile("Maintenance of every node from .*: new fans"))
    tab.go("admin/nodes").get_by_role("button", name="Call off drain").click()
    shows(page, "No maintenance is planned")


def test_a_replay_does_not_show_a_quota_that_rejects_jobs_as_the_better_one(lab, new_tab):
    nodes = f"nodes: [{{name: n, resources: {{{GPU}: 2}}}}]"
    files = {"t.csv": "submit_time,duration,gpus,queue\n0,60,1,a\n0,900,2,a\n1,60,1,a\n"}
    files |= {
        "c.yaml": nodes,
        "x.json": manifest("a"),
        "y.json": manifest("a", capability={GPU: 1}),
    }
    for name, text in files.items():
        (lab.work / name).write_text(text)
    flags = "--cluster=c.yaml", "--queues=x.json", "--queues=y.json", "--html=r.html"
    assert "leave out 1 rejected of 3 jobs" in lab.dibs("replay", "t.csv", *flags).stdout
    page = new_tab(viewport=LAPTOP).page
    page.set_content((lab.work / "r.html").read_text())
    expect(page.get_by_text("y.json rejects 1 of 3 jobs")).to_be_in_viewport()
    tables = page.locator("section:has(table)")
    assert tables.first.get_by_text("1 of 3 rejected").count() == 2
    assert tables.locator(".legend").all_inner_texts() == ["x.json\ny.json"] * 2


def test_a_search_a_page_and_a_place_are_found_again(lab, new_tab):
    values = {"lr": [f"0.{n}" for n in range(1, 111)]}
    sweep = "g" + lab.ada.submit("echo", "{lr}", sweep=values, name="Übung", target="worker")
    page = (tab := new_tab(lab.ada, viewport=LAPTOP)).go(f"jobs?group={sweep}")
    page.get_by_role("link", name="Next").scroll_into_view_if_needed()
    left_at = page.evaluate("scrollY")
    page.get_by_role("link", name="Next").click()
    expect(page.locator("tbody tr").first).to_contain_text("lr=0.51")
    expect(page.get_by_role("heading", level=1)).to_be_in_viewport()
    page.get_by_role("link", name="Queues").click()
    tab.settle().evaluate("history.go(-2)")
    page.wait_for_function("(top) => top > 1000 && scrollY === top", arg=left_at)

    tab.go("jobs").get_by_role("searchbox").fill("übung lr=0.77 echo ada e c h o ü")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.goto(f"{lab.url}/#/jobs?q={'+'.join(map(str, range(201)))}")
    page.reload()
    shows(page, "A search takes at most 200 words")
    tab.forgive("status of 400")
    page.get_by_role("searchbox").fill("übung")
    expect(page.locator("tbody tr")).to_have_count(1)
    expect(page.get_by_role("searchbox")).to_be_focused()

    page.set_viewport_size(PHONE)
    page.get_by_label("Select Übung").check()
    press(page, "Hold 1")
    expect(toasts(page)).to_have_count(1)
    toast, bar = (page.locator(each).bounding_box() for each in (".toast", ".bulk"))
    assert toast["y"] + toast["height"] <= bar["y"]


def test_every_colour_of_a_log_can_be_read(lab, new_tab):
    codes = [f"{side};5;{n}" for side in ("38", "48", "7;38", "31;48") for n in range(256)]
    codes += ["38;2;0;0;0", "38;5;17;48;5;18", "7", "7;30", "30;40", "2;48;5;240"]
    contrasts = f"""async (codes) => {{
        const {{ Terminal, runsOf }} = {IMPORT.format("parts/terminal.js")};
        const screen = document.body.appendChild(document.createElement("div"));
        screen.className = "screen";
        const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3)
            .map((each) => (each / 255 <= 0.04045 ? each / 255 / 12.92 : ((each / 255 + 0.055) / 1.055) ** 2.4))
            .reduce((sum, each, n) => sum + each * [0.2126, 0.7152, 0.0722][n], 0.05);
        return codes.map((code) => {{
            const terminal = new Terminal();
            terminal.write(`\\x1b[${{code}}mx`);
            for (const [rule, value] of Object.entries(runsOf(terminal.lines[0])[0].rules)) screen.style.setProperty(rule, value ?? "");
            const {{ color, backgroundColor }} = getComputedStyle(screen);
            return Math.max(light(color) / light(backgroundColor), light(backgroundColor) / light(color));
        }});
    }}"""  # noqa: E501
    found = new_tab(lab.ada).page.evaluate(contrasts, codes)
    assert [code for code, contrast in zip(codes, found, strict=True) if contrast < 4.5] == []
