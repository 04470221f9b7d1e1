"""The reconcile loop. It is level-triggered: each pass reads all state, decides, and writes only what differs."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

from gpuhealth_operator.clock import now
from gpuhealth_operator.config import Config
from gpuhealth_operator.decide.cache import DecisionCache
from gpuhealth_operator.decide.inputs import Selections
from gpuhealth_operator.decide.records import Decision, decide
from gpuhealth_operator.decide.scheduling.batches import is_suspect_of
from gpuhealth_operator.decide.scheduling.requests import NO_RECORD, CheckRequest
from gpuhealth_operator.decide.state import ClusterState
from gpuhealth_operator.decide.status.cache import StatusCache
from gpuhealth_operator.jobs.monitor import FailedJobs
from gpuhealth_operator.kube import client as kube
from gpuhealth_operator.kube.occupancy import Occupancy
from gpuhealth_operator.kube.repairs import RepairObjects
from gpuhealth_operator.kube.store import Store
from gpuhealth_operator.kube.writer import Writer
from gpuhealth_operator.metrics.measured import MeasurementTexts
from gpuhealth_operator.metrics.snapshot import Snapshot
from gpuhealth_operator.runs.manager import Runs
from gpuhealth_operator.watchers import Watchers

log = logging.getLogger(__name__)

ROUNDS = 4  # a conviction takes two: its place and its taint, then the record of that
SHORTEST_PAUSE_S = 0.05
LONGEST_PAUSE_S = 1  # how late a change may be noticed
LONGEST_REST_S = 5  # how late a deadline may be noticed
UNSETTLED_S = 10  # how long a status waits for the Nodes to match it


class Controller:
    def __init__(self, api: kube.Kube, store: Store, config: Config, led_until: float) -> None:
        """`led_until` is when the last leader was last known to be running."""
        self.last_pass_time = 0.0
        self._store, self._config = store, config
        self._occupancy = Occupancy(api, config)
        self._runs = Runs(api, store, self._occupancy, config.agent)
        self._writer = Writer(api, store, config.quarantine.taint_prefix)
        self._repairs = RepairObjects(api, config.repair, config.workload_poll_interval.total_seconds())
        self._cache, self._selections, self._statuses = DecisionCache(), Selections(), StatusCache()
        self._watchers = Watchers(api, config, store.changed, self._occupancy.gpu_pods_on)
        self._measured = MeasurementTexts()
        self._jobs = FailedJobs(
            api,
            config.jobs,
            self._occupancy.job_pods,
            store.statuses(),
            self._watchers.report_of,
            store.changed,
            led_until,
        )
        self._limits = (0, 0, 0)
        self._settled_at = time.monotonic()
        self._decide_cpu_s = 0.0

    def snapshot(self) -> Snapshot:
        records = list(self._store.records.items.values())
        quarantines, suspects, repairs = self._limits
        return Snapshot(
            leader=True,
            checks=[stored.check for stored in self._store.checks.items.values()],
            watchers=self._watchers.states(),
            nodes=(record.without_measurements() for record in records),
            measured=lambda: self._measured.of(records),
            quarantine_limit=quarantines,
            suspect_limit=suspects,
            repair_limit=repairs,
            last_reconcile_time=self.last_pass_time,
            reconcile_errors=self._writer.errors,
            job_failures=dict(self._jobs.explained),
        )

    async def run(self) -> None:
        async with self._jobs.running(), self._occupancy.watching(self._store.changed), self._watchers.listening():
            await self._loop()

    async def _loop(self) -> None:
        try:
            while True:
                self._store.changed.clear()
                self._runs.stalled.clear()
                errors = self._writer.errors
                try:
                    await self._reconcile()
                    self.last_pass_time = time.time()
                except Exception:
                    self._writer.errors += 1
                    log.exception("A pass failed.")
                await self._rest(after_error=self._writer.errors > errors)
        finally:
            await self._runs.abandon_all()

    async def _rest(self, after_error: bool) -> None:
        """In proportion to what a pass costs, so that deciding leaves most of the CPU to the runs."""
        if after_error:
            await asyncio.sleep(1)
        else:
            await asyncio.sleep(SHORTEST_PAUSE_S)
            pause_s = min(4 * self._decide_cpu_s, LONGEST_PAUSE_S - SHORTEST_PAUSE_S)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._runs.stalled.wait(), pause_s)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._store.changed.wait(), min(0.5 + 45 * self._decide_cpu_s, LONGEST_REST_S))

    async def remove_agents(self) -> None:
        """On the way out, so that an uninstall leaves none behind."""
        await self._writer.each(self._writer.delete_pod, self._runs.unwanted_pods())

    async def _reconcile(self) -> None:
        concluded = self._runs.concluded()  # before anything is written, so these runs' results will have been
        for _ in range(ROUNDS):
            writes = self._writer.writes
            cluster, decision, settled = await self._converge_nodes()
            if self._writer.writes == writes:
                break
        if settled:
            self._settled_at = time.monotonic()
        if settled or time.monotonic() - self._settled_at > UNSETTLED_S:
            self._statuses.keep_only(cluster.requests)
            for request in sorted(cluster.requests, key=lambda request: _turn(request, decision)):
                try:
                    await self._reconcile_check(request, cluster, decision, concluded)
                except Exception:  # one odd check must not stop the others
                    self._writer.errors += 1
                    log.exception("Cannot reconcile check %s.", request.name)
        await self._writer.each(self._writer.delete_pod, self._runs.unwanted_pods())

    async def _converge_nodes(self) -> tuple[ClusterState, Decision, bool]:
        blocked = await self._occupancy.blocked_daemon_sets(
            {name: node for name, node in self._store.nodes.items.items() if node.quarantined}
        )
        await self._repairs.refresh()
        cluster, decision = self._decide(blocked)
        for name, error in decision.errors.items():
            self._writer.errors += 1
            log.error("Cannot decide about node %s.", name, exc_info=error)
        self._runs.supervise(cluster)
        settled = await self._writer.converge_all(cluster, decision)
        self._watchers.follow_up(cluster)
        await self._repairs.converge_all(cluster, self._store.statuses(), decision.records, self._writer)
        return cluster, decision, settled

    def _decide(self, blocked_daemon_sets: dict[str, list[str]]) -> tuple[ClusterState, Decision]:
        began, nodes = time.thread_time(), self._occupancy.with_dra_gpus(self._store.nodes.items)
        cluster = self._store.cluster_state(self._config, nodes, now(), self._selections)
        held = {name for name, record in cluster.records.items() if record.is_held_as_suspect}
        busy = self._occupancy.busy(nodes, self._runs.taken_at(), reserved=held)
        stuck = self._runs.stuck_nodes()
        cluster = replace(
            cluster,
            node_runs=self._runs.node_runs(),
            burn_ins=self._runs.burn_ins(),
            doubted=self._runs.doubted(),
            busy=busy | dict.fromkeys(stuck, True),
            stuck={name for name in stuck if busy.get(name) is False},
            blocked_daemon_sets=blocked_daemon_sets,
            refusals=dict(self._writer.refusals),
            repairs=self._repairs.state(),
            jobs=self._jobs.statuses,
        )
        cluster = self._watchers.with_reports(cluster)
        self._jobs.follow(cluster)
        self._limits = cluster.quarantine_limit, cluster.suspect_limit, cluster.repair_limit
        decision = decide(cluster, self._cache)
        self._decide_cpu_s = time.thread_time() - began
        return cluster, decision

    async def _reconcile_check(
        self, request: CheckRequest, cluster: ClusterState, decision: Decision, concluded: set[str]
    ) -> None:
        due = {name: cause for name, cause in decision.due[request.name].items() if name not in decision.errors}
        run_state = await self._runs.reconcile(request, replace(cluster, records=decision.records), due)
        status = self._statuses.of(request, self._store.statuses(), run_state, cluster.quarantine_limit, cluster.now)
        if await self._writer.each(lambda check: self._writer.save_status(check, status, cluster.now), [request.check]):
            self._runs.status_written(request, concluded)


def _turn(request: CheckRequest, decision: Decision) -> tuple[bool, datetime]:
    """A check with a suspect chooses its nodes first, and then the one that has waited longest."""
    suspects = any(is_suspect_of(request, decision.records.get(name, NO_RECORD)) for name in decision.due[request.name])
    return not suspects, request.check.status.runs.last_end_time or request.start
