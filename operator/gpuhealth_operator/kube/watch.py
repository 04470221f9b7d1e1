"""Runs the watches that fill the store. They write nothing, so there are no finalizers.

kopf takes over the signals of the main thread, and on leaving cancels every task of its loop, so it gets a thread
and a loop of its own.
"""

import asyncio
import itertools
import logging
import threading
from contextlib import suppress
from typing import Any

import kopf

from gpuhealth_operator.api import names
from gpuhealth_operator.api.fields import Json
from gpuhealth_operator.kube.client import ApiError, Kube
from gpuhealth_operator.kube.store import Store, Table

log = logging.getLogger(__name__)

COMPARE_EVERY_S = 120
# A lost connection, a refusal or a busy server says nothing against our version, and is no reason to list a fleet.
RESUMABLE = (0, 401, 403, 404, 429, 502, 503)
PAGE = 50  # of whole objects: a record or a Node can take 100 KiB once it is parsed


async def watch(api: Kube, store: Store, namespace: str) -> None:
    """Runs until cancelled, or until kopf gives up."""
    loop, stop, registry = asyncio.get_running_loop(), threading.Event(), kopf.OperatorRegistry()

    @kopf.on.login(registry=registry)
    async def login(**_: Any) -> kopf.ConnectionInfo:
        header = await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(api.authorization(), loop))
        return _credentials(api, header)

    table: Table[Any]
    for table in (store.checks, store.histories):
        resource = (table.kind.api_version, table.kind.plural)
        kopf.on.event(*resource, id=table.kind.plural, registry=registry)(_handler(table, store, loop))
    identity: Any = names.LEASE  # kopf would look up our user's name, and in the image there is none
    operator = kopf.operator(
        registry=registry,
        settings=_settings(),
        namespaces=[namespace],
        standalone=True,
        identity=identity,
        stop_flag=stop,
    )
    try:
        await asyncio.to_thread(asyncio.run, operator)
    except Exception as error:
        raise ApiError(0, f"a watch failed: {error!r}") from error
    finally:
        stop.set()
    raise ApiError(0, "the watches have ended")


async def follow(api: Kube, store: Store, table: Table[Any]) -> None:
    """For the kinds that a run changes for every node, since kopf takes over a millisecond for an event.

    Runs until cancelled, or until the records' CRD has gone.
    """
    version = ""
    while True:
        try:
            if not version:
                version = await _list(api, table)
                store.relisted.set()
            async with api.watch(table.kind, resourceVersion=version, labelSelector=table.selector) as events:
                async for event, body in events:
                    version = body["metadata"]["resourceVersion"]
                    if event == "DELETED":
                        table.forget(body["metadata"]["name"], body["metadata"]["uid"])
                    elif event != "BOOKMARK":
                        _see(table, body)
            await asyncio.sleep(0.1)
        except ApiError as error:
            if error.status == 404 and table is store.records:
                raise
            if error.status != 410:  # the watch cannot resume where it stopped
                log.warning("Cannot watch %s: %s", table.kind.plural, error)
            if error.status not in RESUMABLE:
                version = ""
            await asyncio.sleep(1)


async def _list(api: Kube, table: Table[Any]) -> str:
    """Returns the version from which a watch starts."""
    async for page in api.pages(table.kind, limit=str(PAGE), labelSelector=table.selector):
        for body in page.pop("items"):
            _see(table, body)
    return str(page["metadata"]["resourceVersion"])


def _see(table: Table[Any], body: Json) -> None:
    try:
        table.see_if_newer(body)
    except Exception:  # one odd object must not stop the watch
        log.exception("Cannot read %s %s.", table.kind.plural, body["metadata"]["name"])


async def until_filled(api: Kube, store: Store) -> None:
    """Nothing may be decided from half a cluster: a missing node would lose its record, a missing taint its place."""
    table: Table[Any]
    for table in store.tables:
        while True:
            existing = await table.compare_with(api)
            with suppress(TimeoutError):
                async with asyncio.timeout(5):  # an object may have gone meanwhile
                    while not existing.keys() <= table.items.keys():
                        await asyncio.sleep(0.05)
                    break
    store.relisted.clear()


async def forget_missed_deletions(api: Kube, store: Store) -> None:
    """After each gap in a watch, and now and then in any case. Runs until cancelled."""
    while True:
        with suppress(TimeoutError):
            await asyncio.wait_for(store.relisted.wait(), COMPARE_EVERY_S)
        await asyncio.sleep(1)
        store.relisted.clear()
        try:
            for table in store.tables:
                await table.compare_with(api)
        except ApiError as error:
            log.warning("Cannot compare what we know with the cluster: %s", error)
            store.relisted.set()


def _handler(table: Table[Any], store: Store, loop: asyncio.AbstractEventLoop) -> Any:
    async def handle(event: kopf.RawEvent, **_: Any) -> None:
        body = dict(event["object"])
        metadata: Any = body["metadata"]
        if event["type"] == "DELETED":
            loop.call_soon_threadsafe(table.forget, metadata["name"], metadata["uid"])
        elif table.is_newer(metadata):
            loop.call_soon_threadsafe(table.put, table.parse(body))
        if event["type"] is None:
            loop.call_soon_threadsafe(store.relisted.set)

    return handle


class _NoDiffs(kopf.MultiDiffBaseStorage):
    """Only change handlers need diffs, and copying every object for them would take a fifth of our CPU."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.persistence.finalizer = f"{names.PREFIX}unused"  # kopf would strip other kopf operators' default one
    settings.persistence.diffbase_storage = _NoDiffs([])
    settings.persistence.progress_storage = kopf.MultiProgressStorage([])
    settings.posting.enabled = False
    settings.scanning.disabled = True
    settings.process.ultimate_exiting_timeout = None
    settings.networking.error_backoffs = itertools.repeat(1)  # the Lease decides when an outage is too long
    settings.watching.chunk_size = PAGE
    settings.queueing.idle_timeout = 0.01  # a worker holds its whole object for this long
    return settings


def _credentials(api: Kube, authorization: str | None) -> kopf.ConnectionInfo:
    scheme, _, token = (authorization or "").partition(" ")
    settings = api.settings
    return kopf.ConnectionInfo(
        server=settings.host,
        ca_path=settings.ssl_ca_cert,
        insecure=not settings.verify_ssl,
        scheme=scheme or None,
        token=token or None,
        certificate_path=settings.cert_file,
        private_key_path=settings.key_file,
        proxy_url=settings.proxy,
        trust_env=True,  # as the client does
    )
