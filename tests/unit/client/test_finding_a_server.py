import os

import pytest

from dibs import home
from dibs.client import endpoint
from dibs.client.login import Login, write_login
from dibs.client.logind import logout_warning
from dibs.model.errors import Invalid
from dibs.server.options import load_options


@pytest.fixture(autouse=True)
def bare(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("DIBS_", "XDG_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "my home"))
    monkeypatch.setattr(endpoint, "SYSTEM_CONFIG", str(tmp_path / "system.toml"))
    monkeypatch.setattr(endpoint, "TEAM_SOCKET", str(tmp_path / "team.sock"))


@pytest.fixture
def nfs(tmp_path, monkeypatch):
    table = tmp_path / "mounts"
    table.write_text(
        "/dev/sda / ext4 rw 0 0\n"
        f"filer:/home {tmp_path}/my\\040home nfs4 rw 0 0\n"
        f"/dev/sdb {tmp_path}/my\\040home/scratch xfs rw 0 0\n"
    )
    monkeypatch.setattr(home, "MOUNT_TABLE", str(table))
    monkeypatch.setattr(home, "LOCAL_FALLBACK_ROOT", str(tmp_path / "local"))
    return tmp_path / "my home"


def test_the_default_home_is_under_the_xdg_data_folder(tmp_path, monkeypatch):
    assert home.find_home().path == f"{tmp_path}/my home/.local/share/dibs"
    monkeypatch.setenv("XDG_DATA_HOME", "/data")
    assert home.find_home().path == "/data/dibs"


def test_a_default_home_on_nfs_moves_to_a_local_folder_and_says_so(nfs, tmp_path):
    found = home.find_home()
    assert found.path == f"{tmp_path}/local/dibs-{os.geteuid()}"
    assert f"is on nfs4, where SQLite is not safe, so dibs works in {found.path}" in found.notice
    assert found.logs == f"{nfs}/.local/share/dibs/hosts/{os.uname().nodename}/logs"


def test_a_chosen_path_on_nfs_is_refused(nfs, tmp_path):
    (tmp_path / "link").symlink_to(nfs)
    with pytest.raises(Invalid, match="nfs4"):
        home.Home(str(tmp_path / "link" / "dibs")).create()
    with pytest.raises(Invalid, match=r"nfs4.*--db"):
        load_options(home.Home(str(tmp_path)), {"db": f"sqlite:///{nfs}/x.db"})
    assert not nfs.exists()
    home.Home(str(nfs / "scratch")).create()
    home.Home(f"{nfs}2").create()


def test_a_labs_server_is_used_and_no_personal_one_may_start(tmp_path, monkeypatch):
    assert endpoint.find_endpoints()[0].home is not None
    (tmp_path / "team.sock").touch()
    assert endpoint.find_endpoints()[0] == endpoint.parse_url(f"unix://{tmp_path}/team.sock", "")
    (tmp_path / "system.toml").write_text('url = "https://queue.example/dibs/"')
    found = endpoint.find_endpoints()[0]
    assert (found.host, found.port, found.prefix, found.home) == (
        "queue.example",
        443,
        "/dibs",
        None,
    )
    (tmp_path / "system.toml").write_text("url = ")
    with pytest.raises(Invalid, match="not valid TOML"):
        endpoint.find_endpoints()[0]
    monkeypatch.setenv("DIBS_HOME", str(tmp_path))
    assert endpoint.find_endpoints()[0].home.path == str(tmp_path)


def test_several_servers_may_be_named_with_commas_or_as_a_list(tmp_path, monkeypatch):
    def hosts():
        return [(found.host, found.has_peers) for found in endpoint.find_endpoints()]

    for urls in ('"http://a:1, http://b:1,"', '["http://a:1", "http://b:1", "http://a:1"]'):
        (tmp_path / "system.toml").write_text(f"url = {urls}")
        assert hosts() == [("a", True), ("b", True)]
    for urls, cause in [("[]", "names no server"), ('["http://a", 1]', "must look like.*not '1'")]:
        (tmp_path / "system.toml").write_text(f"url = {urls}")
        with pytest.raises(Invalid, match=cause):
            hosts()
    monkeypatch.setenv("DIBS_URL", "http://c:1")
    assert hosts() == [("c", False)]


@pytest.mark.parametrize(
    ("urls", "token"), [("", "t"), ("http://b/", "t"), ("http://a,http://other", None)]
)
def test_a_stored_token_goes_only_to_the_servers_that_it_is_for(monkeypatch, urls, token):
    write_login(Login("http://a, http://b", "t"))
    monkeypatch.setenv("DIBS_URL", urls)
    assert {found.token for found in endpoint.find_endpoints()} == {token}


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path, monkeypatch):
    (tmp_path / "config.toml").write_text(
        '\ufeffport = 1\r\nconfig-dir = "here"\r\nsimulate_gpus = "a100:1"\r\nmax_attempts = 5\r\n'
    )
    monkeypatch.setenv("DIBS_PORT", "2")
    monkeypatch.setenv("DIBS_SIMULATE_GPUS", "a100:2")
    options = load_options(home.Home(str(tmp_path)), {"port": 3, "host": None})
    assert (options.port, options.simulate_gpus) == (3, "a100:2")
    assert (options.config_dir, options.settings) == (f"{tmp_path}/here", {"max_attempts": 5})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prot = 1", "did you mean 'port'"),
        ("port = 70000", "port must be"),
        ("port = true", "port must be"),
        ("port = ", "not valid TOML"),
        ("host = 1", "host must be text"),
        ("db = 'mysql://u:secret@h/d'", "'mysql://' is not known"),
        ("max_attempts = 0", "config.toml: max_attempts"),
        ("resources = {licence = 'many'}", "resources: licence"),
    ],
)
def test_a_bad_config_file_names_the_cause(tmp_path, text, message):
    (tmp_path / "config.toml").write_text(text)
    with pytest.raises(Invalid, match=message):
        load_options(home.Home(str(tmp_path)), {})


@pytest.mark.parametrize(
    ("cgroup", "logind", "warned"),
    [
        ("/user.slice/session-4.scope", "KillUserProcesses=yes\nKillExcludeUsers=", True),
        ("/user.slice/session-4.scope", "#KillUserProcesses=yes\nKillExcludeUsers=", False),
        ("/system.slice/cron.service", "KillUserProcesses=yes\nKillExcludeUsers=", False),
        ("/user.slice/user@1000.service/app.slice/terminal.scope", "", True),
        ("/system.slice/slurmstepd.scope/job_12/step_0", "", True),
    ],
)
def test_it_warns_where_leaving_would_kill_the_server(tmp_path, cgroup, logind, warned):
    for name, text in {
        "proc/self/cgroup": f"0::{cgroup}",
        "etc/systemd/logind.conf": logind,
    }.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert (logout_warning(str(tmp_path)) is not None) is warned
