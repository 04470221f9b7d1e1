"""The runs in progress: at most one for each check, and a node is in one at a time.

A run is created, named in its check's status, started, concluded, recorded, and retired once its pods have gone. Any
agent pod that no run wants is deleted, which is also all the recovery that a dead operator's runs need.
"""

import asyncio
import logging
import random
import time
from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from datetime import timedelta

from gpuhealth.model.burn_in import BurnIn
from gpuhealth.model.probes import Probe
from gpuhealth_operator import config
from gpuhealth_operator.api.resources.check import RunOutcome
from gpuhealth_operator.api.resources.node_health import BurnInProgress, Cause
from gpuhealth_operator.clock import now
from gpuhealth_operator.decide.pod_status import AgentPod
from gpuhealth_operator.decide.scheduling import batches, suspects_together
from gpuhealth_operator.decide.scheduling.node_run import NodeRun
from gpuhealth_operator.decide.scheduling.requests import NO_RECORD, CheckRequest
from gpuhealth_operator.decide.scheduling.skips import skip_of
from gpuhealth_operator.decide.state import ClusterState
from gpuhealth_operator.decide.status.check import RunState
from gpuhealth_operator.kube import client as kube
from gpuhealth_operator.kube.occupancy import Occupancy
from gpuhealth_operator.kube.store import Store
from gpuhealth_operator.runs.participants import Participant
from gpuhealth_operator.runs.run import Run

log = logging.getLogger(__name__)

POD_EXIT_S = 30
STUCK_AFTER = timedelta(minutes=2)


@dataclass
class ActiveRun:
    run: Run
    task: asyncio.Task[None] | None = None
    recorded_at: float | None = None


class Runs:
    def __init__(self, api: kube.Kube, store: Store, occupancy: Occupancy, agent: config.AgentConfig) -> None:
        self._api, self._store, self._occupancy, self._agent = api, store, occupancy, agent
        self._active: dict[str, ActiveRun] = {}  # by the check's uid
        self._rng = random.Random()
        self.stalled = asyncio.Event()  # a check can make no progress until the next pass
        store.pods.on_change = self._pod_changed

    def taken_at(self) -> dict[str, float]:
        """The nodes that runs are using, partners first."""
        participants = [
            (participant, active.run)
            for active in self._active.values()
            for participant in self._active_participants(active)
        ]
        return {
            participant.node.name: run.began
            for participant, run in sorted(participants, key=lambda pair: pair[0].cause is not None)
        }

    def stuck_nodes(self) -> set[str]:
        """An agent that will not die, as on a hung GPU, keeps its node as busy as a job would."""
        return {
            pod.node for pod in self._store.pods.items.values() if pod.deleted and now() - pod.deleted > STUCK_AFTER
        }

    def node_runs(self) -> dict[str, NodeRun]:
        return {name: node_run for active in self._active.values() for name, node_run in active.run.node_runs.items()}

    def burn_ins(self) -> dict[str, tuple[str, BurnInProgress]]:
        return {name: (uid, each) for uid, active in self._active.items() for name, each in active.run.burn_ins.items()}

    def doubted(self) -> set[tuple[str, str]]:
        return {(active.run.request.name, name) for active in self._active.values() for name in active.run.doubted}

    def concluded(self) -> set[str]:
        return {active.run.id for active in self._active.values() if active.run.outcome}

    def supervise(self, cluster: ClusterState) -> None:
        """Abandons runs whose check has changed, and gives up nodes that may no longer be used."""
        requests = {request.check.metadata.uid: request for request in cluster.requests}
        for uid, active in list(self._active.items()):
            request = requests.get(uid)
            if request is None or (not active.run.outcome and (_must_stop(active.run, request) or not active.task)):
                log.info("Run %s of check %s is abandoned.", active.run.id, active.run.request.name)
                self._drop(uid)
                continue
            for participant in self._active_participants(active):
                if why := self._reason_to_withdraw(request, participant, cluster):
                    active.run.withdraw(participant.node.name, why)
                    self._occupancy.note_given_up(participant.node.name)

    async def reconcile(self, request: CheckRequest, cluster: ClusterState, due: Mapping[str, Cause]) -> RunState:
        """Retires the check's run, or creates one. Never both, so that every check gets its turn and can complete."""
        uid = request.check.metadata.uid
        if active := self._active.get(uid):
            if not self._is_over(active):
                return RunState(active.run.progress)
            self._drop(uid)
            self.stalled.set()
            return RunState(None, active.run.outcome or RunOutcome.ABANDONED, time.time() - active.run.began)
        if due and (run := self._next_run(request, cluster, due)):
            self._active[uid] = ActiveRun(run)
            return RunState(run.progress)
        return RunState()

    def status_written(self, request: CheckRequest, recorded: Set[str]) -> None:
        """A new run may now start, and one whose results are stored may lose its pods."""
        active = self._active.get(request.check.metadata.uid)
        if active and not active.task:
            log.info(
                "Run %s of check %s starts on %d nodes.", active.run.id, request.name, len(active.run.participants)
            )
            active.task = asyncio.create_task(active.run.execute(self._store, self._agent))
            active.task.add_done_callback(lambda _: self.stalled.set())
        elif active and active.run.id in recorded and not active.recorded_at:
            log.info("Run %s of check %s ended: %s.", active.run.id, request.name, active.run.outcome)
            active.recorded_at, active.run.node_runs, active.run.doubted = time.monotonic(), {}, []
            if self._is_over(active):  # it has no pod whose end would ask for the next pass
                self._store.changed.set()

    def unwanted_pods(self) -> list[AgentPod]:
        unrecorded = [active for active in self._active.values() if not active.recorded_at]
        wanted = {
            participant.pod
            for active in unrecorded
            for participant in active.run.participants.values()
            if not participant.released
        }
        return [pod for pod in self._store.pods.items.values() if pod.name not in wanted]

    async def abandon_all(self) -> None:
        tasks = [active.task for active in self._active.values() if active.task]
        for uid in list(self._active):
            self._drop(uid)
        await asyncio.gather(*tasks, return_exceptions=True)

    def _pod_changed(self, pod: AgentPod) -> None:
        """Asks for a pass only if there is something for it to do. A run follows the pods that it uses by itself."""
        active = next((each for each in self._active.values() if each.run.id == pod.run), None)
        participant = active.run.participants.get(pod.node) if active else None
        if not (active and participant) or participant.released or participant.pod != pod.name:
            self._store.changed.set()
        elif self._is_over(active):
            self._store.changed.set()
            self.stalled.set()
        elif active.recorded_at and not pod.deleted and pod.name in self._store.pods.items:
            self._store.changed.set()  # it came too late to be deleted with the others

    def _drop(self, uid: str) -> None:
        if task := self._active.pop(uid).task:
            task.cancel()
        self._store.changed.set()

    def _active_participants(self, active: ActiveRun) -> list[Participant]:
        return (
            []
            if active.run.outcome
            else [participant for participant in active.run.participants.values() if not participant.released]
        )

    def _is_over(self, active: ActiveRun) -> bool:
        if not active.recorded_at:
            return False
        pods_left = any(pod.run == active.run.id for pod in self._store.pods.items.values())
        return not pods_left or time.monotonic() - active.recorded_at > POD_EXIT_S

    def _reason_to_withdraw(self, request: CheckRequest, participant: Participant, cluster: ClusterState) -> str | None:
        name = participant.node.name
        node = cluster.nodes.get(name)
        if node is None or node.uid != participant.node.uid:
            return "the node was deleted"
        if node.identity.boot_id != participant.node.identity.boot_id:
            return "the node rebooted"
        if participant.cause and name not in request.nodes:
            return "the check no longer selects the node"
        if skip := skip_of(node, cluster.records.get(name, NO_RECORD), request.spec, request.profile):
            return skip.message
        return "a GPU workload needs the node" if cluster.busy.get(name) else None

    def _next_run(self, request: CheckRequest, cluster: ClusterState, due: Mapping[str, Cause]) -> Run | None:
        claimed = {
            name
            for active in self._active.values()
            for name, participant in active.run.participants.items()
            if participant.cause or not participant.released
        }
        leaving = {pod.node for pod in self._store.pods.items.values()} - claimed
        if (leaving - self.stuck_nodes()) & due.keys():
            return None  # an abandoned run's pods are about to go, and nodes are best compared all together
        claimed |= leaving
        nodes, records = cluster.nodes, cluster.records
        pool = batches.partner_pool(request, nodes)

        def is_free(name: str) -> bool:
            return name not in claimed and cluster.busy.get(name) is False

        idle = set(filter(is_free, due))
        idle -= suspects_together.awaiting_their_job(idle, filter(cluster.busy.get, due), records, cluster.now)
        while members := batches.choose_due(request, [nodes[name] for name in idle], records):
            if batches.wants_partners(request, members, records):
                others = pool.difference(member.name for member in members)
                fit = [nodes[name] for name in others if batches.is_fit_partner(request, nodes[name], records)]
                spare = [node for node in fit if is_free(node.name)]
                members = batches.with_partners(request, members, spare, records, self._rng)
                free = (node for name, node in nodes.items() if is_free(name))
                joining = suspects_together.undecided_suspects(request, members, free, records)
                members, due = members + joining, {**{each.name: Cause.SUSPECTED for each in joining}, **due}
                soon_free = claimed.intersection(node.name for node in fit) - self.stuck_nodes()
                if soon_free and batches.is_too_few(request, members, records):
                    return None
                if waiting := batches.awaiting_partners(request, members, due, fit, records):
                    idle -= waiting
                    continue
            alone = batches.has_no_possible_partner(request, members, map(nodes.__getitem__, pool), records)
            causes = [due[member.name] for member in members if not member.borrowed]
            plan = batches.plan_of(request, alone, self._rng.getrandbits(32), causes)
            in_use = [nodes[name] for name, busy in cluster.busy.items() if busy and name in nodes]
            members = batches.with_fabric_use(request, members, in_use)
            if Probe.BURN_IN in plan.probes:
                members = [replace(each, burn_in=self._burn_in_done(request, each.name, due)) for each in members]
            plan = replace(plan, burn_in_s=request.spec.burn_in_duration.total_seconds())
            return Run(self._api, request, members, nodes, due, plan)
        return None

    def _burn_in_done(self, request: CheckRequest, node: str, due: Mapping[str, Cause]) -> BurnIn | None:
        """A retry for another probe's sake keeps a burn-in that has passed, unless passes are being counted."""
        stored = self._store.records.items.get(node)
        record = stored.unpacked().status if stored else NO_RECORD
        if not (entry := request.entry(record)):
            return None
        if entry.burn_in and entry.burn_in.request == request.digest:
            return entry.burn_in.so_far
        result = entry.result if due.get(node) is Cause.RETRY and not (record.convictions or record.suspicion) else None
        if not (result and result.burn_in and Probe.BURN_IN in result.passed):
            return None
        return result.burn_in.model_copy(update={"findings": [f for f in result.findings if f.probe is Probe.BURN_IN]})


def _must_stop(run: Run, request: CheckRequest) -> bool:
    """Any other run finishes when its check is suspended, but a burn-in could take a day. It goes on later."""
    return request.inputs != run.request.inputs or (request.spec.suspend and run.has_burn_in)
