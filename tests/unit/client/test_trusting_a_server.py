import ssl

import pytest

from dibs.api.joining import ServerInfo, login_command
from dibs.client import endpoint
from dibs.client.login import Login, write_login
from dibs.home import Home
from dibs.model.errors import Invalid
from dibs.model.fingerprints import parse_fingerprints
from dibs.server.certificate import keep_own_certificate, read_certificate

A, B = (f"sha256:{digit * 64}" for digit in "ab")


@pytest.fixture(autouse=True)
def a_machine_of_its_own(tmp_path, monkeypatch):
    for name in ("HOME", "URL", "TOKEN", "FINGERPRINT", "PLAIN_HTTP"):
        monkeypatch.delenv(f"DIBS_{name}", raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setattr(endpoint, "SYSTEM_CONFIG", str(tmp_path / "system.toml"))


def pins(*arguments, **options):
    return endpoint.find_endpoints(*arguments, **options)[0].fingerprints


def test_a_pin_goes_with_the_url_that_it_was_given_for(tmp_path, monkeypatch):
    (tmp_path / "system.toml").write_text(f'url = "https://lab"\nfingerprint = ["{A}", "{B}"]')
    assert (pins(), pins("https://other")) == ((A, B), ())
    write_login(Login("https://lab", "t", fingerprints=(A,), plain_http=True))
    assert (pins(), pins("https://lab/"), pins("https://other")) == ((A,), (A,), ())
    assert not endpoint.find_endpoints("http://other")[0].plain_http
    monkeypatch.setenv("DIBS_URL", "https://lab")
    monkeypatch.setenv("DIBS_FINGERPRINT", B)
    assert (pins(), pins("https://other"), pins(fingerprint=A)) == ((B,), (), (A,))


@pytest.mark.parametrize("written", ["dibs_secret", A[:-1], A + "0", f"{A},sha1:ab", [1]])
def test_a_fingerprint_that_is_none_is_refused_and_not_shown(written):
    with pytest.raises(Invalid, match=r"^it must be sha256: and 64 hexadecimal digits") as refusal:
        parse_fingerprints(written, "it")
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    "host", ["lab", "10.0.0.1", "127.0.0.1.example", "localhost.lab", "[fd::1]"]
)
def test_plain_http_is_only_for_loopback(host):
    for private in ("http://LOCALHOST", "http://127.0.1.1", "http://[::1]", f"https://{host}"):
        endpoint.refuse_plain_http(endpoint.parse_url(private, ""))
    with pytest.raises(Invalid, match="--plain-http"):
        endpoint.refuse_plain_http(endpoint.parse_url(f"http://{host}", ""))


@pytest.mark.parametrize(
    ("url", "public_url", "traits", "line"),
    [
        ("http://127.0.0.1:8000", None, {}, None),
        ("http://127.0.0.1:8000", "https://lab", {}, "https://lab"),
        ("https://10.0.0.1:8000", None, {}, "https://10.0.0.1:8000"),
        ("https://10.0.0.1:8000", "https://lab/dibs", {"own": True}, "https://lab/dibs"),
        ("https://10.0.0.1:443", "https://lab", {"own": True}, f"https://lab --fingerprint {A}"),
        ("https://[::]:8000", "https://lab:9", {"own": True}, f"https://lab:9 --fingerprint {A}"),
        ("https://10.0.0.1:8000", "http://lab:8000", {"own": True}, "http://lab:8000"),
        ("http://10.0.0.1:8000", "https://lab", {"plain": True}, "https://lab"),
        ("http://10.0.0.1:8000", None, {"plain": True}, "http://10.0.0.1:8000 --plain-http"),
    ],
)
def test_a_line_pins_only_the_servers_own_certificate_where_it_is_met(
    url, public_url, traits, line
):
    paths = dict.fromkeys(("socket", "home", "database", "config_dir", "log_dir", "version"), "")
    info = ServerInfo(
        pid=1,
        url=url,
        public_url=public_url,
        fingerprint=A if url.startswith("https") else None,
        own_certificate="own" in traits,
        plain_http="plain" in traits,
        **paths,
    )
    assert login_command(info) == (line and f"dibs login {line}")


def test_a_certificate_is_kept_and_a_damaged_one_is_never_replaced_unasked(tmp_path):
    home = Home(str(tmp_path))
    pem, fingerprint = read_certificate(keep_own_certificate(home, ["lab.example", "", "größe"]))
    assert read_certificate(keep_own_certificate(home, ["renamed"])) == (pem, fingerprint)
    assert ssl.create_default_context(cadata=pem).cert_store_stats()["x509"] == 1
    for damaged in ("", pem):
        (tmp_path / "tls-key.pem").write_text(damaged)
        with pytest.raises(Invalid, match="is damaged; restore it"):
            keep_own_certificate(home, [])
        assert (tmp_path / "tls-key.pem").read_text() == damaged
