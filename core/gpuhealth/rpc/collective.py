"""One collective among several agents: starts the leader, passes on its rendezvous, and tells all of a failure."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping

from gpuhealth.rpc.protocol import CollectiveRequest, NodeReport
from gpuhealth.rpc.wire import JobRequest, JobStatus, Rendezvous, Stop, leader_of

RunOnNode = Callable[[JobRequest, Callable[[JobStatus], None]], Awaitable[NodeReport]]


class CollectiveCall:
    # Not closures: those would form a cycle, and keep the caller's task and its result until a full collection.
    def __init__(
        self,
        request: CollectiveRequest,
        partner_hosts: Mapping[str, str | None],
        run: RunOnNode,
        stop: Callable[[str, Stop], None],
    ) -> None:
        self._request, self._partner_hosts, self._run, self._stop = request, partner_hosts, run, stop
        self._began = time.monotonic()
        self._group = asyncio.TaskGroup()
        self._runs: dict[str, asyncio.Task[NodeReport]] = {}
        self._stops_sent: list[Stop] = []

    async def reports(self, give_up: asyncio.Event | None) -> dict[str, NodeReport]:
        leader, runs = leader_of(self._request), self._runs
        async with self._group:
            self._start(leader, None)
            watcher = asyncio.create_task(self._stop_when(give_up or asyncio.Event()))
            try:
                await runs[leader]
                await asyncio.wait(runs.values())
            finally:
                watcher.cancel()
        # The others were not at fault and did not run: no ranks, and nothing against their agents.
        return {node: runs[node].result() if node in runs else NodeReport() for node in self._request.gpus}

    def _start(self, node: str, rendezvous: Rendezvous | None) -> None:
        # All nodes' deadlines fall together, or the ranks killed first would look like crashes to the rest.
        left = max(self._request.deadline_s - (time.monotonic() - self._began), 0.001)
        request = self._request.model_copy(update={"deadline_s": left}) if rendezvous else self._request
        job = JobRequest(node=node, request=request, rendezvous=rendezvous, partner_host=self._partner_hosts[node])
        self._runs[node] = self._group.create_task(self._run_on_node(job))

    async def _run_on_node(self, job_request: JobRequest) -> NodeReport:
        report = await self._run(job_request, self._on_status)
        if report.unavailable and len(self._runs) > 1:
            self._stop_all(Stop())
        return report

    def _on_status(self, status: JobStatus) -> None:
        if status.rendezvous or (status.report and not status.report.unavailable):
            for node in self._request.gpus.keys() - self._runs.keys():
                self._start(node, status.rendezvous)
        for stop in _stops_to_send(status, self._stops_sent):
            self._stop_all(stop)

    async def _stop_when(self, given_up: asyncio.Event) -> None:
        await given_up.wait()
        self._stop_all(Stop(overdue=True))

    def _stop_all(self, stop: Stop) -> None:
        for node in self._request.gpus:
            if node not in self._runs or not self._runs[node].done():
                self._stop(node, stop)


def _stops_to_send(status: JobStatus, sent: list[Stop]) -> Iterator[Stop]:
    """For the failures that the other nodes have not been told of. Adds them to `sent`."""
    for cause_known, failed in ((True, status.cause_known), (False, status.failed)):
        told = {each for stop in sent if stop.cause_known or not cause_known for each in stop.communicators or ()}
        if untold := set(failed) - told:
            sent.append(Stop(communicators=sorted(untold), cause_known=cause_known))
            yield sent[-1]
