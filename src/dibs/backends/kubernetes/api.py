"""Requests to the API server.

lightkube reads the kubeconfig and signs each request. Its own verbs are not used: they read logs
as lines of text, which loses carriage returns and bytes, and never notice a watch gone silent.
"""

import asyncio
import logging
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, contextmanager, suppress
from itertools import chain, repeat
from json import JSONDecodeError

import httpx2
import msgspec
import yaml
from lightkube import ConfigError, KubeConfig, SingleConfig
from lightkube.config.client_adapter import user_auth, verify_cluster

from dibs.backends.kubernetes.objects import Pod
from dibs.model.errors import Invalid
from dibs.model.text import printable

log = logging.getLogger(__name__)

Params = Mapping[str, str | int]

SECONDS_TO_ANSWER = 30.0
_JSON = {"Content-Type": "application/json"}
_AT_A_TIME = 8
_MALFORMED = (400, 413, 422)
_NOT_THE_OBJECTS_FAULT = (None, 401, 429)


class KubeError(Exception):
    """A failed request. With no status no answer came, and it may have been carried out."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(printable(message))
        self.status = status


class ApiStatus(msgspec.Struct):
    message: str = ""
    code: int = 500


class Api:
    def __init__(self, kubeconfig: str | None, namespace: str | None) -> None:
        try:
            config = _read_config(kubeconfig)
            if config.user is None:
                raise ConfigError("its context names no user")
            self.tls = verify_cluster(config.cluster, config.user, config.abs_file)
            if config.user.token_file:  # kubectl reads it from the kubeconfig's folder
                config.user.token_file = str(config.abs_file(config.user.token_file))
            self.auth = user_auth(config.user)
            self.server = config.cluster.server
            self._shared = self._new_client()
        except yaml.YAMLError:  # its message is not shown: it quotes a line, maybe a token
            raise Invalid(f"the kubeconfig {kubeconfig} is not valid YAML") from None
        except (KeyError, TypeError, AttributeError) as error:
            lack = f"it lacks {error}" if isinstance(error, KeyError) else "it has the wrong shape"
            raise Invalid(f"{kubeconfig} is not a usable kubeconfig: {lack}") from None
        except (ConfigError, OSError, ValueError, httpx2.InvalidURL) as error:
            source = f"the kubeconfig {kubeconfig}" if kubeconfig else "this Pod's service account"
            raise Invalid(f"cannot use {source}: {error}") from None
        self.namespace = namespace or config.namespace
        # False while another server could have taken over the Pods and their logs.
        self.is_active: Callable[[], bool] = lambda: True

    def require_active(self) -> None:
        if not self.is_active():
            raise KubeError("this server may no longer be the active one")

    def path(self, kind: str, *rest: str) -> str:
        """Returns the API path of a core kind in the namespace, such as `pods`."""
        return "/".join(("/api/v1/namespaces", self.namespace, kind, *rest))

    async def call(
        self, method: str, path: str, body: object = None, params: Params | None = None
    ) -> bytes:
        content = None if body is None else msgspec.json.encode(body)
        with self.translating():
            reply = await self._shared.request(
                method, path, content=content, params=params, headers=_JSON
            )
        check_reply(reply)
        return reply.content

    @asynccontextmanager
    async def stream(
        self, path: str, params: Params, most_silence: float
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """Streams a reply on its own connection, since a pool scans all of its own per request."""
        timeout = httpx2.Timeout(SECONDS_TO_ANSWER, read=most_silence)
        async with AsyncExitStack() as stack:
            with self.translating():
                client = await stack.enter_async_context(self._new_client())
                request = client.stream("GET", path, params=params, timeout=timeout)
                if not (reply := await stack.enter_async_context(request)).is_success:
                    await reply.aread()
            check_reply(reply)
            yield await stack.enter_async_context(aclosing(self._chunks(reply)))

    async def _chunks(self, reply: httpx2.Response) -> AsyncGenerator[bytes]:
        with self.translating():
            async for chunk in reply.aiter_bytes():
                yield chunk

    def _new_client(self) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(
            base_url=self.server, verify=self.tls, auth=self.auth, timeout=SECONDS_TO_ANSWER
        )

    @contextmanager
    def translating(self) -> Iterator[None]:
        try:
            yield
        except (ConfigError, KeyError, JSONDecodeError) as error:  # from an exec plugin
            raise KubeError(f"no token could be had: {error}", 401) from None
        except (httpx2.HTTPError, OSError) as error:
            cause = str(error) or type(error).__name__
            raise KubeError(f"no answer from {self.server}: {cause}") from None


def _read_config(kubeconfig: str | None) -> SingleConfig:
    if kubeconfig is None and "KUBERNETES_SERVICE_HOST" not in os.environ:
        raise Invalid("this server does not run in a Pod, so it needs --kubeconfig FILE")
    read = KubeConfig.from_file(kubeconfig) if kubeconfig else KubeConfig.from_service_account()
    config = read.get()
    assert config is not None  # `get` raises instead
    return config


def check_reply(reply: httpx2.Response) -> None:
    if not reply.is_success:
        message = ""
        with suppress(msgspec.DecodeError):
            message = msgspec.json.decode(reply.content, type=ApiStatus).message
        raise KubeError(message or f"{reply.status_code} {reply.reason_phrase}", reply.status_code)


def pauses() -> Iterator[float]:
    return chain((0.2, 0.5, 1.0, 2.0), repeat(5.0))


class Writes:
    """Creates and deletes objects in the namespace, a few at a time, until the API answers."""

    def __init__(self, api: Api, patience: float) -> None:
        self._api, self._patience = api, patience
        # The limits are separate, so that a cancel does not wait behind a thousand starts.
        self._creating, self._deleting = (asyncio.Semaphore(_AT_A_TIME) for _ in range(2))

    async def create(self, kind: str, manifest: object, wanted: Callable[[], bool]) -> None:
        """Creates an object while it is `wanted`. Raises KubeError only for a lasting refusal.

        A quota's or a webhook's refusal may pass, so it is retried for a while.
        """
        refused_for = 0.0
        for pause in pauses():
            try:
                async with self._creating:
                    self._api.require_active()
                    if wanted():
                        await self._api.call("POST", self._api.path(kind), manifest)
                return
            except KubeError as error:
                if error.status == 409:  # an earlier try got through
                    return
                refused = error.status not in _NOT_THE_OBJECTS_FAULT
                if error.status in _MALFORMED or (refused and refused_for >= self._patience):
                    raise
                refused_for = refused_for + pause if refused else 0.0
            await asyncio.sleep(pause)

    async def delete_pod(self, pod: Pod) -> None:
        """Deletes a Pod with the grace that it states, and never another Pod of the same name."""
        await self.delete("pods", pod.metadata.name, {"preconditions": {"uid": pod.metadata.uid}})

    async def delete(self, kind: str, name: str, conditions: object = None) -> None:
        logged = False
        for pause in pauses():
            try:
                async with self._deleting:
                    self._api.require_active()
                    await self._api.call("DELETE", self._api.path(kind, name), conditions)
                return
            except KubeError as error:
                if error.status in (404, 409):
                    return
                if error.status and not logged:
                    log.error("cannot delete %s/%s yet: %s", kind, name, error)
                    logged = True
            await asyncio.sleep(pause)

    async def pod_exists(self, name: str) -> bool:
        waits = pauses()
        while True:
            try:
                async with self._deleting:
                    await self._api.call("GET", self._api.path("pods", name))
                return True
            except KubeError as error:
                if error.status == 404:
                    return False
            await asyncio.sleep(next(waits))
