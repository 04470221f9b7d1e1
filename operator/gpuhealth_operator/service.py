"""Serves /metrics and the health endpoints, and runs the controller while this operator holds the Lease.

Each term as leader starts from an empty store, exactly as a new process would. So there is one way to recover.
"""

import asyncio
import logging
import signal
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from aiohttp import web

from gpuhealth_operator import metrics
from gpuhealth_operator.api import names
from gpuhealth_operator.config import Config
from gpuhealth_operator.controller import Controller
from gpuhealth_operator.kube import watch
from gpuhealth_operator.kube.client import CHECKS, NODE_HEALTHS, NODE_HISTORIES, ApiError, Kube
from gpuhealth_operator.kube.lease import Lease, LeaseLost
from gpuhealth_operator.kube.store import Store, Table
from gpuhealth_operator.metrics.snapshot import Snapshot

log = logging.getLogger(__name__)

STALLED_S = 600
GOODBYE_S = 10


class OperatorService:
    def __init__(self, api: Kube, config: Config) -> None:
        self._api, self._config = api, config
        self._lease = Lease(api, config.namespace, config.lease_duration)
        self._controller: Controller | None = None
        self._store = Store(config.namespace)
        self._leading_since: float | None = None
        self._rendering = asyncio.Lock()
        self._cannot_start = ""

    async def run(self, host: str, port: int) -> None:
        """Until SIGTERM or SIGINT."""
        app = web.Application()
        app.add_routes(
            [web.get("/metrics", self._metrics), web.get("/healthz", self._live), web.get("/readyz", self._ready)]
        )
        server = web.AppRunner(app, access_log=None)
        await server.setup()
        await web.TCPSite(server, host, port).start()
        leading = asyncio.create_task(self._lead_when_allowed())
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, leading.cancel)
        with suppress(asyncio.CancelledError):
            await leading
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(GOODBYE_S):
                if self._controller:
                    await self._controller.remove_agents()
                await self._lease.release()
        await server.cleanup()

    async def _wait_for_crds(self) -> None:
        """Before the Lease, and so not ready: `helm --wait` then reports the upgrade as failed."""
        while True:
            try:
                kinds = (CHECKS, NODE_HEALTHS, NODE_HISTORIES)
                missing = [f"{kind.plural}.{names.GROUP}" for kind in kinds if not await self._api.serves(kind)]
                if not missing:
                    return
                problem = f"these CRDs are not installed: {', '.join(missing)}. Apply all of this release's crds/"
            except ApiError as error:
                problem = str(error)
            if problem != self._cannot_start:
                log.error("Waiting to start, because %s", problem)
            self._cannot_start = problem
            await asyncio.sleep(1)

    async def _lead_when_allowed(self) -> None:
        await self._wait_for_crds()
        self._cannot_start = ""
        while True:
            led_until = await self._lease.acquire()
            self._leading_since = time.time()
            try:
                await self._lead(led_until)
            except* (LeaseLost, ApiError) as failure:
                log.warning("No longer leading: %s", failure.exceptions[0])
            self._controller = self._leading_since = None
            await asyncio.sleep(1)

    async def _lead(self, led_until: float) -> None:
        store = self._store = Store(self._config.namespace)
        async with asyncio.TaskGroup() as group:
            group.create_task(self._lease.keep())
            group.create_task(watch.watch(self._api, store, self._config.namespace))
            table: Table[Any]
            for table in (store.records, store.nodes, store.pods):
                group.create_task(watch.follow(self._api, store, table))
            await watch.until_filled(self._api, store)
            group.create_task(watch.forget_missed_deletions(self._api, store))
            self._controller = Controller(self._api.for_leader(self._lease.is_held), store, self._config, led_until)
            await self._controller.run()

    async def _metrics(self, request: web.Request) -> web.StreamResponse:
        async with self._rendering:  # a second scrape can use what the first has encoded
            snapshot = self._controller.snapshot() if self._controller else Snapshot()
            nodes = self._store.nodes.items.values() if self._controller else ()
            tainted = {node.name: node.created.timestamp() for node in nodes if node.has_taint(names.STARTUP_TAINT)}
            snapshot = replace(snapshot, api_requests=dict(self._api.requests), startup_tainted=tainted)
            chunks = await asyncio.to_thread(metrics.chunks, snapshot)
        response = web.StreamResponse(headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})
        with suppress(ConnectionError):  # the scraper gave up
            await response.prepare(request)
            for chunk in chunks:
                await response.write(chunk)
                await asyncio.sleep(0)
        return response

    async def _live(self, _: web.Request) -> web.Response:
        progress = max(self._leading_since or time.time(), self._controller.last_pass_time if self._controller else 0)
        if time.time() - progress > STALLED_S:
            raise web.HTTPServiceUnavailable(text=f"no pass has finished in {STALLED_S} s")
        return web.Response(text="ok")

    async def _ready(self, _: web.Request) -> web.Response:
        if not self._lease.reachable:
            raise web.HTTPServiceUnavailable(text=self._cannot_start or "the Lease cannot be reached")
        return web.Response(text="ok")
