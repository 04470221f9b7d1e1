"""The HTTP client of the agents. They never call each other: it passes on the rendezvous and stops them."""

import asyncio
import socket
import time
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Self, TypeVar

import aiohttp

from gpuhealth.rpc.collective import CollectiveCall
from gpuhealth.rpc.connection import RETRY_PAUSE_S, AgentAddress, AgentUnavailable, AgentUnreachable, Connection
from gpuhealth.rpc.protocol import CollectiveRequest, LocalRequest, NodeReport, Reach
from gpuhealth.rpc.reach import REACH_S, try_connection
from gpuhealth.rpc.wire import About, JobRequest, JobStatus, ReachReply, ReachRequest, Stop

T = TypeVar("T")

OVERTIME_S = 20  # past a probe's deadline, for a report to cross a slow link
REPLY_LIMIT = 2 << 20
REPLY_LIMIT_WITH_LOGS = 64 << 20


class HttpFleet:
    """A `Fleet`, used as an async context manager. While it is open, its agents are kept from exiting."""

    def __init__(
        self,
        agents: Mapping[str, AgentAddress] | None = None,
        *,
        all_logs: bool = False,
        keepalive_s: float = 30,
        patience_s: float = 5,
    ) -> None:
        self.about: dict[str, About] = {}  # of the agents that `wait_ready` found ready
        self._initial = agents or {}
        self._all_logs = all_logs
        self._keepalive_s = keepalive_s
        self._patience_s = patience_s
        self._connections: dict[str, Connection] = {}
        self._lost: dict[str, str] = {}
        self._never_reached: set[str] = set()  # lost only because we cannot reach them; other nodes may
        self._waits: dict[str, set[asyncio.Timeout]] = {}
        self._background_calls: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar()
        )
        for node, agent in self._initial.items():
            self.add(node, agent)
        self._keepalive = asyncio.create_task(self._keep_alive())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._keepalive.cancel()
        async with self._session:
            try:
                if self._background_calls:
                    await asyncio.wait(self._background_calls, timeout=1)  # lets the stops of cancelled calls go out
            finally:
                for background_call in self._background_calls:
                    background_call.cancel()
                await asyncio.gather(self._keepalive, *self._background_calls, return_exceptions=True)

    def add(self, node: str, agent: AgentAddress) -> None:
        limit = REPLY_LIMIT_WITH_LOGS if self._all_logs else REPLY_LIMIT
        self._connections[node] = Connection(self._session, agent, limit)
        self._lost.pop(node, None)

    def lose(self, node: str, reason: str) -> None:
        """Calls to this node, under way and to come, end at once as unavailable for this reason."""
        self._lost[node] = reason
        self._never_reached.discard(node)
        for wait in self._waits.get(node, ()):
            if not wait.expired():
                wait.reschedule(0)

    async def wait_ready(self, timeout_s: float = 60, nodes: Iterable[str] | None = None) -> dict[str, str]:
        """Waits until agents accept our token and can run probes. Returns why not for the rest, which are lost."""
        names = list(self._connections if nodes is None else nodes)
        await asyncio.gather(*(self._wait_ready(node, timeout_s) for node in names))
        return {node: self._lost[node] for node in names if node in self._lost}

    async def probe(self, node: str, request: LocalRequest) -> NodeReport:
        return await self._run(uuid.uuid4().hex, JobRequest(node=node, request=request), lambda _: None)

    async def collective(
        self, request: CollectiveRequest, give_up: asyncio.Event | None = None
    ) -> dict[str, NodeReport]:
        job, hosts = uuid.uuid4().hex, {node: self._partner_host(request, node) for node in request.gpus}
        return await CollectiveCall(request, hosts, partial(self._run, job), partial(self._stop, job)).reports(give_up)

    async def reach(self, node: str | None, peer: str) -> Reach:
        """Whether `node`, or with None this process, can reach the address of `peer`'s agent."""
        if peer not in self._connections or (peer in self._lost and peer not in self._never_reached):
            return Reach.UNKNOWN
        try:
            request = await _resolved(self._connections[peer].agent)
            if node is None:
                return await try_connection(request)
            reply = await self._within(2 * REACH_S, node, lambda to: to.call("POST", "/reach", ReachReply, request))
        except (AgentUnavailable, OSError, ValueError):
            return Reach.UNKNOWN
        return reply.reach

    def _partner_host(self, request: CollectiveRequest, node: str) -> str | None:
        partners = (self._connections.get(other) for other in request.gpus if other != node)
        return next((partner.agent.host for partner in partners if partner), None)

    async def _run(self, job: str, job_request: JobRequest, on_status: Callable[[JobStatus], None]) -> NodeReport:
        job_request.all_logs = self._all_logs

        async def follow(connection: Connection) -> NodeReport:
            status = await connection.call("PUT", f"/jobs/{job}", JobStatus, job_request, self._patience_s)
            while True:
                on_status(status)
                if status.report:
                    return status.report
                path = f"/jobs/{job}?seen={status.version}"
                status = await connection.call("GET", path, JobStatus, None, self._patience_s)

        try:
            return _checked_report(
                job_request, await self._within(job_request.request.deadline_s + OVERTIME_S, job_request.node, follow)
            )
        except AgentUnavailable as reason:
            self._stop(job, job_request.node, Stop())
            return NodeReport(unavailable=str(reason))
        except asyncio.CancelledError:
            self._stop(job, job_request.node, Stop())
            raise

    async def _within(self, seconds: float, node: str, exchange: Callable[[Connection], Awaitable[T]]) -> T:
        """Talks to a node until the time is up or the node is lost."""
        if node in self._lost or node not in self._connections:
            raise AgentUnavailable(self._lost.get(node, "it has no agent"))
        waits, wait = self._waits.setdefault(node, set()), asyncio.timeout(seconds)
        try:
            async with wait:
                waits.add(wait)
                return await exchange(self._connections[node])
        except TimeoutError:
            raise AgentUnreachable(self._lost.get(node, f"the agent gave no answer in {seconds:.0f} s")) from None
        finally:
            waits.discard(wait)

    async def _wait_ready(self, node: str, timeout_s: float) -> None:
        why_not = ""

        async def ask(connection: Connection) -> About:
            nonlocal why_not
            while True:
                try:
                    if (about := await connection.call("GET", "/about", About)).ready:
                        return about
                    why_not = f"the agent was still loading torch after {timeout_s:.0f} s"
                except AgentUnreachable as reason:
                    why_not = str(reason)
                await asyncio.sleep(RETRY_PAUSE_S)

        try:
            self.about[node] = await self._within(timeout_s, node, ask)
        except AgentUnavailable as reason:
            timed_out = isinstance(reason, AgentUnreachable) and node not in self._lost
            self.lose(node, why_not if timed_out and why_not else str(reason))
            if timed_out:
                self._never_reached.add(node)

    def _stop(self, job: str, node: str, stop: Stop) -> None:
        self._call_in_background(
            node, lambda to: to.call("POST", f"/jobs/{job}/stop", JobStatus, stop, self._patience_s)
        )

    def _call_in_background(self, node: str, call: Callable[[Connection], Coroutine[None, None, object]]) -> None:
        """Makes a call that nobody waits for."""

        async def run() -> None:
            with suppress(AgentUnavailable):
                await self._within(OVERTIME_S, node, call)

        task = asyncio.create_task(run())
        self._background_calls.add(task)
        task.add_done_callback(self._background_calls.discard)

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(self._keepalive_s / 4)
            for node, connection in self._connections.items():
                if time.monotonic() - connection.last_call > self._keepalive_s * 0.75 and node not in self._lost:
                    self._call_in_background(node, lambda to: to.call("GET", "/about", About))


async def _resolved(agent: AgentAddress) -> ReachRequest:
    async with asyncio.timeout(REACH_S):
        found = await asyncio.get_running_loop().getaddrinfo(agent.host, agent.port, type=socket.SOCK_STREAM)
    return ReachRequest.model_validate({"address": found[0][4][0], "port": agent.port})


def _checked_report(job_request: JobRequest, report: NodeReport) -> NodeReport:
    """The campaign looks ranks up by the GPUs that it asked for, so a report on any others is refused."""
    request = job_request.request
    if report.unavailable:
        return report
    gpus = [rank.gpu for rank in report.ranks]
    if isinstance(request, CollectiveRequest):
        expected = gpus == request.gpus[job_request.node]
    else:
        expected = gpus in (request.gpus, [None])
    if not expected:
        raise AgentUnavailable("the agent's report is not on the GPUs that it was asked about")
    return report
