"""Lists and watches one kind of other people's objects, and keeps only a summary of those that matter.

kopf holds each whole object while it hands it over, and stops on an API that is absent or forbidden. That suits our
checks, but neither every pod of a cluster nor APIs that only some clusters have.
"""

import asyncio
import logging
from collections.abc import Callable, Set
from typing import Generic, Protocol, TypeVar

from gpuhealth_operator.api.fields import Json
from gpuhealth_operator.kube import client as kube

log = logging.getLogger(__name__)

Summary = TypeVar("Summary")

RETRY_S = 1


class DeletionListener(Protocol):
    """For a caller whose `summarize` also keeps something of its own, and must learn what has gone."""

    def deleted(self, key: tuple[str, str]) -> None: ...

    def listed(self, keys: Set[tuple[str, str]]) -> None: ...


class Reflector(Generic[Summary]):
    """`summarize` returns None for an object of no interest. `kinds` are versions of one API, the preferred first."""

    def __init__(self, kinds: list[kube.ResourceKind], summarize: Callable[[Json], Summary | None], **query: str):
        self.items: dict[tuple[str, str], Summary] = {}  # by namespace and name
        self.current = False  # the items are what the cluster has, which is none if it lacks the API
        self.listed = False  # ever
        self.answered = asyncio.Event()  # the first try has ended, well or not
        self.listener: DeletionListener | None = None
        self._kinds, self._summarize, self._query = kinds, summarize, query
        self._version = ""

    async def run(self, api: kube.Kube, changed: asyncio.Event, absent_retry_s: float) -> None:
        """Until cancelled."""
        kind, complaint = None, ""
        while True:
            try:
                if kind is None:
                    kind = await self._list_any_version(api, changed)
                if kind is None:
                    await asyncio.sleep(absent_retry_s)
                else:
                    await self._watch(api, kind, changed)
                    await asyncio.sleep(RETRY_S / 10)
                complaint = ""
            except kube.ApiError as error:
                self.current = False
                self.answered.set()
                if not error.is_transient:  # such as 410: the watch cannot resume where it stopped
                    kind = None
                if error.status not in (404, 410) and str(error) != complaint:
                    log.warning("Cannot watch %s: %s", self._kinds[0].plural, complaint := str(error))
                await asyncio.sleep(absent_retry_s if error.status == 403 else RETRY_S)

    async def _list_any_version(self, api: kube.Kube, changed: asyncio.Event) -> kube.ResourceKind | None:
        served, keys = None, set()
        items: dict[tuple[str, str], Summary] = {}
        for kind in self._kinds:
            if await api.serves(kind):
                served = kind
                async for page in api.pages(kind, **self._query):
                    for body in page.pop("items"):
                        self._put(items, body)
                        keys.add(_key(body))
                    self._version = page["metadata"]["resourceVersion"]
                break
        if items != self.items or not self.current:
            changed.set()
        self.items, self.current, self.listed = items, True, True
        if self.listener:
            self.listener.listed(keys)
        self.answered.set()
        return served

    async def _watch(self, api: kube.Kube, kind: kube.ResourceKind, changed: asyncio.Event) -> None:
        async with api.watch(kind, resourceVersion=self._version, **self._query) as events:
            self.current = True
            async for event, body in events:
                self._version = body["metadata"]["resourceVersion"]
                if event == "BOOKMARK":
                    continue
                before = self.items.get(key := _key(body))
                self._put(self.items, body)  # also its last state, which may tell why it went
                if event == "DELETED":
                    self.items.pop(key, None)
                    if self.listener:
                        self.listener.deleted(key)
                if self.items.get(key) is not before:
                    changed.set()

    def _put(self, items: dict[tuple[str, str], Summary], body: Json) -> None:
        """An equal summary does not replace the old one, which may tell when it was first seen."""
        key = _key(body)
        try:
            summary = self._summarize(body)
        except (LookupError, TypeError, ValueError, AttributeError) as error:  # a custom resource may hold anything
            log.warning("Ignoring %s %s, which cannot be read: %r", self._kinds[0].plural, "/".join(key), error)
            summary = None
        if summary is None:
            items.pop(key, None)
        else:
            items[key] = self.items[key] if self.items.get(key) == summary else summary


def _key(body: Json) -> tuple[str, str]:
    return body["metadata"].get("namespace", ""), body["metadata"]["name"]
