"""An API server client that works with plain dicts.

The official client finds credentials and sends requests. Its typed models would cost six times the CPU, and would
refuse the fields of a profile that they do not know.
"""

import asyncio
import copy
import os
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Self
from urllib.parse import quote, urlencode, urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
from kubernetes.aio import client, config
from pydantic_core import from_json

from gpuhealth_operator.api import names
from gpuhealth_operator.api.fields import Json

TIMEOUT_S = 30
LONGEST_RETRY_AFTER_S = 60
WATCH_S = 60  # a watch is renewed this often, so a connection that died silently is soon noticed
PAGE = 250
METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"


@dataclass(frozen=True)
class ResourceKind:
    api_version: str
    plural: str
    namespace: str | None = None

    def within(self, namespace: str) -> "ResourceKind":
        return ResourceKind(self.api_version, self.plural, namespace)

    @property
    def root(self) -> str:
        return f"{'/api' if self.api_version == 'v1' else '/apis'}/{self.api_version}"

    def path(self, name: str = "", subresource: str = "") -> str:
        scope = f"namespaces/{self.namespace}" if self.namespace else ""
        return "/".join(filter(None, (self.root, scope, self.plural, quote(name, safe=""), subresource)))


CHECKS = ResourceKind(names.API_VERSION, names.CHECKS)
NODE_HEALTHS = ResourceKind(names.API_VERSION, names.NODE_HEALTHS)
NODE_HISTORIES = ResourceKind(names.API_VERSION, names.NODE_HISTORIES)
NODES = ResourceKind("v1", "nodes")
PODS = ResourceKind("v1", "pods")
EVENTS = ResourceKind("v1", "events", "default")  # where those about cluster-scoped objects belong
DAEMON_SETS = ResourceKind("apps/v1", "daemonsets")
LEASES = ResourceKind("coordination.k8s.io/v1", "leases")
RESOURCE_SLICES = ResourceKind("resource.k8s.io/v1", "resourceslices")
RESOURCE_CLAIMS = ResourceKind("resource.k8s.io/v1", "resourceclaims")
KUEUE_WORKLOADS = [ResourceKind(f"kueue.x-k8s.io/{version}", "workloads") for version in ("v1beta2", "v1beta1")]
VOLCANO_POD_GROUPS = ResourceKind("scheduling.volcano.sh/v1beta1", "podgroups")


class ApiError(Exception):
    """`status` is the HTTP status, or 0 where there was no answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_transient(self) -> bool:
        return self.status in (0, 429) or self.status >= 500


class Kube:
    """Keyword arguments that are not named become query parameters, such as labelSelector."""

    def __init__(self, api: client.ApiClient) -> None:
        self.requests: Counter[tuple[str, str]] = Counter()  # by method and status
        self.settings = api.configuration
        self._api = api
        self._timeout_s: float = TIMEOUT_S
        self._is_leader: Callable[[], bool] = lambda: True

    def with_timeout(self, seconds: float) -> Self:
        """The same connection, for a caller that would rather try again than wait long for one answer."""
        impatient = copy.copy(self)
        impatient._timeout_s = seconds
        return impatient

    def for_leader(self, is_leader: Callable[[], bool]) -> Self:
        """The same connection, which sends a write only while `is_leader()`."""
        guarded = copy.copy(self)
        guarded._is_leader = is_leader
        return guarded

    @classmethod
    @asynccontextmanager
    async def connect(cls, kubeconfig: str | None = None, context: str | None = None) -> AsyncIterator[Self]:
        """Uses the pod's service account unless a kubeconfig or context is named. Raises ApiError with neither."""
        settings = client.Configuration()
        kubeconfig = kubeconfig or os.environ.get("KUBECONFIG")
        try:
            if "KUBERNETES_SERVICE_HOST" in os.environ and not kubeconfig and not context:
                config.load_incluster_config(settings)
            else:
                await config.load_kube_config(kubeconfig, context, settings, persist_config=False)
        except config.ConfigException as error:
            raise ApiError(0, f"no cluster to connect to: {error}") from error
        # Left to aiohttp, the proxy is looked up in the environment for each request, on a thread.
        server = urlsplit(settings.host)
        if not settings.proxy and not proxy_bypass(server.hostname or ""):
            settings.proxy = getproxies().get(server.scheme)
        settings.client_session_kwargs = {"trust_env": False}
        async with client.ApiClient(settings) as api:
            yield cls(api)

    @asynccontextmanager
    async def second_connection(self) -> AsyncIterator[Self]:
        """For another thread's event loop."""
        async with client.ApiClient(self.settings) as api:
            second = copy.copy(self)
            second._api = api
            yield second

    async def authorization(self) -> str | None:
        """The header's present value: tokens are rotated."""
        bearer = (await self.settings.auth_settings()).get("BearerToken")
        return bearer["value"].strip() if bearer and bearer["value"] else None

    async def serves(self, kind: ResourceKind) -> bool:
        """Asks discovery, which needs no rights: without them, a list of an absent API is refused as forbidden."""
        group = await self._unless_missing("GET", kind.root)
        return group is not None and any(each["name"] == kind.plural for each in group["resources"])

    @asynccontextmanager
    async def watch(self, kind: ResourceKind, **query: str) -> AsyncIterator[AsyncIterator[tuple[str, Json]]]:
        """Gives each event's type and object, until the server ends the watch."""

        async def events() -> AsyncIterator[tuple[str, Json]]:
            while (line := await response.content.readline()).endswith(b"\n"):
                event = from_json(line)
                if event["type"] == "ERROR":
                    raise ApiError(event["object"]["code"], event["object"]["message"])
                yield event["type"], event["object"]

        query |= {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(WATCH_S)}
        with self._reaching("GET"):
            async with await self._send("GET", kind.path(), None, query, {}, WATCH_S + 15) as response:
                yield events()

    async def get(self, kind: ResourceKind, name: str) -> Json | None:
        return await self._unless_missing("GET", kind.path(name))

    async def tail(self, kind: ResourceKind, name: str, keep: int, **query: str) -> tuple[bytes, int]:
        """The last `keep` bytes of a pod's log, and how many the server sent."""
        end, size = b"", 0
        with self._reaching("GET"):
            async with await self._send("GET", kind.path(name, "log"), None, query, {}, self._timeout_s) as response:
                async for chunk in response.content.iter_any():
                    end, size = (end + chunk)[-keep:], size + len(chunk)
        return end, size

    async def pages(self, kind: ResourceKind, accept: str = "application/json", **query: str) -> AsyncIterator[Json]:
        query = {"limit": str(PAGE)} | query
        while True:
            page = await self._request("GET", kind.path(), query=query, accept=accept)
            yield page
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    async def list(self, kind: ResourceKind, **query: str) -> list[Json]:
        return [item async for page in self.pages(kind, **query) for item in page["items"]]

    async def create(self, kind: ResourceKind, body: Json) -> Json:
        return await self._request("POST", kind.path(), body)

    async def replace(self, kind: ResourceKind, body: Json) -> Json:
        return await self._request("PUT", kind.path(body["metadata"]["name"]), body)

    async def patch(
        self, kind: ResourceKind, name: str, body: object, subresource: str = "", style: str = "merge"
    ) -> Json:
        """`style` is merge, strategic-merge or json."""
        return await self._request("PATCH", kind.path(name, subresource), body, f"application/{style}-patch+json")

    async def delete(self, kind: ResourceKind, name: str, **options: object) -> Json | None:
        """`options` are DeleteOptions."""
        return await self._unless_missing("DELETE", kind.path(name), options)

    async def _unless_missing(self, method: str, path: str, body: object = None) -> Json | None:
        try:
            return await self._request(method, path, body)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    async def _request(
        self,
        method: str,
        path: str,
        body: object = None,
        content_type: str = "application/json",
        query: dict[str, str] | None = None,
        accept: str = "application/json",
    ) -> Json:
        if method in ("POST", "PUT", "PATCH"):
            query = {"fieldManager": names.FIELD_MANAGER}
        headers = {"Accept": accept, "Content-Type": content_type}
        with self._reaching(method):
            response = await self._send(method, path, body, query, headers, self._timeout_s)
            answer: Json = from_json(await response.read())
        return answer

    async def _send(
        self,
        method: str,
        path: str,
        body: object,
        query: dict[str, str] | None,
        headers: dict[str, str],
        timeout_s: float,
    ) -> aiohttp.ClientResponse:
        """Returns a good response, unread. A server that sheds load says when to try again, and is obeyed."""
        url = self.settings.host.rstrip("/") + path + (f"?{urlencode(query)}" if query else "")
        give_up_at = time.monotonic() + TIMEOUT_S
        while True:
            headers = headers | {"User-Agent": names.FIELD_MANAGER}
            if authorization := await self.authorization():
                headers["Authorization"] = authorization
            if method != "GET" and not self._is_leader():
                raise ApiError(0, f"{method} {path}: this operator no longer holds the Lease")
            answer = await self._api.call_api(method, url, headers, body, _request_timeout=timeout_s)
            response: aiohttp.ClientResponse = answer.response
            self.requests[method, str(response.status)] += 1
            if response.status < 400:
                return response
            data, is_status = await response.read(), response.headers.get("Content-Type") == "application/json"
            message = from_json(data).get("message") if is_status else data.decode(errors="replace").strip()
            error, pause = ApiError(response.status, f"{method} {path}: {message}"), response.headers.get("Retry-After")
            if not (error.is_transient and pause and pause.isdecimal()):
                raise error
            await asyncio.sleep(min(max(int(pause), 1), LONGEST_RETRY_AFTER_S))
            if time.monotonic() > give_up_at:
                raise error

    @contextmanager
    def _reaching(self, method: str) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, OSError) as error:
            self.requests[method, "0"] += 1
            raise ApiError(0, f"cannot reach {self.settings.host}: {str(error) or 'no answer in time'}") from error
