"""A server's options: from flags, else `DIBS_*` variables, else `config.toml`."""

import os
import re
import ssl
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct

from dibs.backends.kubernetes.options import (
    ClusterOptions,
    PodTemplate,
    check_namespace,
    read_toleration,
    read_volume,
)
from dibs.backends.replicate.options import CloudOptions
from dibs.configs import parse_toml, read_if_there, read_text
from dibs.control.drafting.resources import as_pairs
from dibs.home import TEAM_SOCKET, VISIBILITY_VARIABLES, Home, refuse_network_path
from dibs.model.db_url import MALFORMED, is_postgres
from dibs.model.env_files import read_variables
from dibs.model.errors import Invalid
from dibs.model.options import naming
from dibs.model.settings import Settings, read_settings, read_switch
from dibs.model.text import did_you_mean, quote
from dibs.model.units import parse_duration
from dibs.node.monitor import read_resources
from dibs.server import locations
from dibs.server.logs import read_log_format
from dibs.store.store import check_postgres_url

_NOT_A_PAIR = "they must be a certificate and its own key, as PEM, without a passphrase"

_PATHS = (
    "db",
    "config_dir",
    "log_dir",
    "tls_cert",
    "tls_key",
    "team_socket",
    "kubeconfig",
    "pod_template",
)
_OPTIONS = (
    *_PATHS,
    "host",
    "port",
    "log_format",
    "simulate_gpus",
    "resources",
    "labels",
    "ignore_gpu_processes",
    "plain_http",
    "public_url",
    "cloud_timeout",
    "local_jobs",
    "namespace",
    "tolerations",
    "volumes",
    "pod_timeout",
    "sync_queues",
)
_KEYS = (*_OPTIONS, *Settings.__struct_fields__)


class ServerOptions(Struct, frozen=True, kw_only=True):
    host: str
    port: int | None  # None if nobody chose one
    database: str  # a path, or a URL that may hold a password
    config_dir: str
    log_dir: str
    log_format: str
    simulate_gpus: str | None
    resources: dict[str, int]
    labels: dict[str, str]
    ignore_gpu_processes: tuple[str, ...]
    tls: tuple[str, str] | None  # the files of the certificate and the key
    plain_http: bool  # whether, with no such files, it serves no TLS even beyond loopback
    team_socket: str | None
    public_url: str | None
    local_jobs: bool
    cloud: CloudOptions | None
    cluster: ClusterOptions | None
    settings: dict[str, Any]
    # What flags and variables chose, as variables that would choose it again from anywhere.
    as_variables: dict[str, str]


def variable_for(key: str) -> str:
    return f"DIBS_{key.upper()}"


def load_options(home: Home, flags: Mapping[str, object]) -> ServerOptions:
    chosen = _chosen(flags)
    values = _unless_chosen(home) | chosen
    locations.refuse_missing_file(home, database := _database(values.get("db", home.database)))
    return ServerOptions(
        host=_text(values, "host") or "127.0.0.1",
        port=_port(values.get("port")),
        database=database,
        config_dir=values.get("config_dir", home.configs),
        log_dir=values.get("log_dir", home.logs),
        log_format=read_log_format(_text(values, "log_format")),
        simulate_gpus=_text(values, "simulate_gpus"),
        resources=read_resources(_pairs("resources", values)),
        labels={key: str(value) for key, value in _pairs("labels", values).items()},
        ignore_gpu_processes=tuple(_words("ignore_gpu_processes", values)),
        tls=_tls(values),
        plain_http=_switch("plain_http", values, False),
        team_socket=_team_socket(values),
        public_url=_url("public_url", _text(values, "public_url")),
        local_jobs=_switch("local_jobs", values, True),
        cloud=_cloud(home, values),
        cluster=_cluster(values),
        settings=read_settings({k: v for k, v in values.items() if k not in _OPTIONS}),
        as_variables={variable_for(key): str(value) for key, value in chosen.items()},
    )


def load_database(home: Home, flag: str | None) -> str:
    """Returns the database's location, without checking the other options."""
    return _database((_unless_chosen(home) | _chosen({"db": flag})).get("db", home.database))


def is_option(variable: str) -> bool:
    return variable in VISIBILITY_VARIABLES or variable in map(variable_for, _KEYS)


def _chosen(flags: Mapping[str, object]) -> dict[str, Any]:
    chosen: dict[str, Any] = {
        key: value for key in _KEYS if (value := os.environ.get(variable_for(key)))
    }
    chosen |= {key: value for key, value in flags.items() if value is not None}
    _anchor_paths(chosen, os.getcwd() if chosen.keys() & set(_PATHS) else "/")
    return chosen


def _unless_chosen(home: Home) -> dict[str, Any]:
    configured = configured_in(home)
    return configured | locations.remembered(home, configured)


def configured_in(home: Home) -> dict[str, Any]:
    path = home.config_file
    if not os.path.exists(path):
        return {}
    values = parse_toml(read_text(path), path)
    values = {key.replace("-", "_"): value for key, value in values.items()}
    values.pop("require_token", None)  # a setting of the first release; tokens are always needed
    with naming(path):
        for key in values.keys() - set(_KEYS):
            raise Invalid(f"there is no option {quote(key)}{did_you_mean(key, _KEYS)}")
        _anchor_paths(values, home.path)
        read_settings({key: value for key, value in values.items() if key not in _OPTIONS})
    return values


def _anchor_paths(values: dict[str, Any], base: str) -> None:
    for key in _PATHS:
        if (path := _text(values, key)) is None:
            values.pop(key, None)
            continue
        if key == "team_socket" and path == "none":
            continue
        if key == "db":
            if is_postgres(path):
                continue
            if re.match(r"postgres(ql)?:(?!//)|.*\bpassword=", path):  # paths get shown
                raise Invalid(f"db: {MALFORMED}")
            scheme, has_scheme, rest = path.partition("://")
            if has_scheme and not (scheme == "sqlite" and rest.startswith("/")):
                known = "sqlite:///PATH or postgresql://USER@HOST/NAME"
                raise Invalid(f"db: {quote(scheme + '://')} is not known; use {known}")
            path = rest[1:] if has_scheme else path
            if path in ("", ":memory:"):
                raise Invalid("db: name a file, since jobs must outlive the server")
        values[key] = os.path.normpath(os.path.join(base, os.path.expanduser(path)))


def _database(location: str) -> str:
    if is_postgres(location):
        with naming("db"):
            check_postgres_url(location)
        return location
    refuse_network_path(location, "--db")
    return os.path.realpath(location)


def _text(values: Mapping[str, Any], key: str) -> str | None:
    value = values.get(key)
    if value is not None and (not isinstance(value, str) or "\0" in value):
        found = "" if key == "db" else f", not {quote(value)}"  # it may hold a password
        raise Invalid(f"{key} must be text in quotes{found}")
    return value or None


def _tls(values: Mapping[str, Any]) -> tuple[str, str] | None:
    cert, key = values.get("tls_cert"), values.get("tls_key")
    if not (cert or key):
        return None
    if not (cert and key):
        raise Invalid("TLS needs both --tls-cert and --tls-key")
    try:
        ssl.create_default_context(ssl.Purpose.CLIENT_AUTH).load_cert_chain(cert, key, lambda: "")
    except OSError as error:
        cause = error.strerror if not isinstance(error, ssl.SSLError) else _NOT_A_PAIR
        raise Invalid(f"cannot serve TLS with {cert} and {key}: {cause}") from None
    return cert, key


def _url(name: str, url: str | None) -> str | None:
    if not url:
        return None
    with suppress(ValueError):  # a port or brackets that make no sense
        if re.fullmatch(r"https?://[\w.\[\]:-]+(/[!-~]*)?", url) and urlsplit(url).port != 0:
            return url
    raise Invalid(f"{name} must look like https://HOST")


def _switch(key: str, values: Mapping[str, Any], default: bool) -> bool:
    with naming(key):
        return read_switch(values.get(key, default))


def _team_socket(values: Mapping[str, Any]) -> str | None:
    path = values.get("team_socket", TEAM_SOCKET if os.geteuid() == 0 else None)
    return None if path == "none" else path


def _cloud(home: Home, values: Mapping[str, Any]) -> CloudOptions | None:
    """Returns the connection to Replicate, or None without a token.

    The token is not a server option, since options are written down and shown by `ps`.
    """
    stored = read_variables(read_if_there(home.cloud_file) or "", {}, home.cloud_file)
    variables = stored | {name: value for name, value in os.environ.items() if value}
    base_url = variables.get("REPLICATE_BASE_URL", "https://api.replicate.com")
    if not (token := variables.get("REPLICATE_API_TOKEN", "").strip()):
        return None
    if not re.fullmatch("[!-~]+", token):
        raise Invalid("REPLICATE_API_TOKEN holds characters that no token has")
    _url("REPLICATE_BASE_URL", base_url)
    return CloudOptions(
        base_url=base_url,
        token=token,
        timeout=_timeout(values, "cloud_timeout", 20),
        public_url=_text(values, "public_url"),
    )


def _words(key: str, values: Mapping[str, Any]) -> list[str]:
    value = values.get(key, [])
    words = value.split(",") if isinstance(value, str) else value
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        raise Invalid(f"{key} must be a list of strings, not {quote(value)}")
    return [word.strip() for word in words if word.strip()]


def _port(value: object) -> int | None:
    if value is None:
        return None
    text = str(value).strip()
    if not (text.isascii() and text.isdigit() and len(text) <= 5 and int(text) <= 65535):
        raise Invalid(f"port must be a number from 0 to 65535, not {quote(value)}")
    return int(text)


def _pairs(key: str, values: Mapping[str, Any]) -> dict[str, Any]:
    given = values.get(key, {})
    return given if isinstance(given, dict) else as_pairs(key, _words(key, values))


def _cluster(values: Mapping[str, Any]) -> ClusterOptions | None:
    """Returns the cluster's options, or None unless `kubeconfig` or `namespace` is given.

    A server that merely runs in a Pod, or beside a kubeconfig, has no cluster.
    """
    kubeconfig, namespace = values.get("kubeconfig"), _text(values, "namespace")
    tolerations, volumes = _words("tolerations", values), _words("volumes", values)
    sync_queues = _switch("sync_queues", values, False)
    if not (kubeconfig or namespace):
        if tolerations or volumes or sync_queues or values.keys() & {"pod_template", "pod_timeout"}:
            raise Invalid(
                "tolerations, volumes, pod_template, pod_timeout and sync_queues are for a "
                "cluster; give --kubeconfig FILE, or in a Pod --namespace NAME"
            )
        return None
    if not find_spec("lightkube"):
        raise Invalid("Kubernetes needs lightkube; install the extra dibs-queue[kubernetes]")
    if kubeconfig and not os.path.isfile(kubeconfig):
        raise Invalid(f"kubeconfig: there is no file {kubeconfig}")
    timeout = _timeout(values, "pod_timeout", 30)
    with naming("namespace"):
        namespace = namespace and check_namespace(namespace)
    with naming("tolerations"):
        tolerated = tuple(map(read_toleration, tolerations))
    with naming("volumes"):
        mounted = tuple(map(read_volume, volumes))
    return ClusterOptions(
        kubeconfig=kubeconfig,
        namespace=namespace,
        tolerations=tolerated,
        volumes=mounted,
        pod_template=_pod_template(values.get("pod_template")),
        pod_timeout=timeout,
        sync_queues=sync_queues,
    )


def _timeout(values: Mapping[str, Any], key: str, default: int) -> float:
    with naming(key):
        if not (timeout := parse_duration(str(values.get(key, default)))):
            raise Invalid("it must be longer than 0s")
    return timeout


def _pod_template(path: str | None) -> PodTemplate:
    if path is None:
        return PodTemplate()
    from dibs.backends.kubernetes.template import read_pod_template  # which needs the extra

    with naming("pod_template"):
        return read_pod_template(read_text(path), path)
