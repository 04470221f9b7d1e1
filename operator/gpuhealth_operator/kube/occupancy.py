"""Follows what other people's work does with GPUs: which nodes it uses, and which it is waiting for.

It watches pods, and, where the cluster has those APIs, DRA's slices and claims and Kueue's and Volcano's queues.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Hashable, Mapping, Set
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import datetime
from typing import Any

from gpuhealth_operator.api import names
from gpuhealth_operator.api.fields import Json
from gpuhealth_operator.config import Config
from gpuhealth_operator.decide import dra
from gpuhealth_operator.decide.jobs.pods import JobPod, has_watch_label
from gpuhealth_operator.decide.nodes import Node
from gpuhealth_operator.decide.scheduling.placement import may_run_on
from gpuhealth_operator.decide.scheduling.queues import pending_pod_group, pending_workload
from gpuhealth_operator.decide.scheduling.workload import (
    GpuPod,
    PendingPod,
    blocked_daemon_sets,
    fits_on,
    gpu_pod_of,
    wanted_nodes,
)
from gpuhealth_operator.kube import client as kube
from gpuhealth_operator.kube.job_pods import JobPods
from gpuhealth_operator.kube.reflector import Reflector

log = logging.getLogger(__name__)

# A watch reports a pod that leaves its selection as it was before, so failed pods stay in it to show how they died.
_NOT_SUCCEEDED = "status.phase!=Succeeded"


class Occupancy:
    def __init__(self, api: kube.Kube, config: Config) -> None:
        self._api = api
        interval = config.workload_poll_interval.total_seconds()
        self._placing_s = interval / 2  # a pod that is younger may be about to be placed elsewhere
        self._patience_s = 12 * interval  # a pod that leaves an idle node unused this long waits for something else
        profiles = config.agent.profiles.values()
        self._gpus = gpus = {profile.gpu_resource for profile in profiles}
        classes = {dra.DRIVER, *(profile.gpu_device_class for profile in profiles)}
        self._pods: Reflector[GpuPod] = Reflector(
            [kube.PODS], self._summarize_pod, fieldSelector=_NOT_SUCCEEDED, labelSelector=f"!{names.RUN_LABEL}"
        )
        self._pods.listener = self.job_pods = JobPods()
        self._workloads: Reflector[list[PendingPod]] = Reflector(
            kube.KUEUE_WORKLOADS, lambda body: pending_workload(body, gpus, _first_seen(body, self._workloads))
        )
        self._pod_groups: Reflector[list[PendingPod]] = Reflector(
            [kube.VOLCANO_POD_GROUPS], lambda body: pending_pod_group(body, gpus, _first_seen(body, self._pod_groups))
        )
        self._claims = Reflector([kube.RESOURCE_CLAIMS], lambda body: dra.claim_of(body, classes))
        self._slices = Reflector([kube.RESOURCE_SLICES], dra.slice_of, fieldSelector=f"spec.driver={dra.DRIVER}")
        self._occupied: set[str] = set()
        self._freed_at: dict[str, float] = {}
        self._given_up_at: dict[str, float] = {}
        self._changed = asyncio.Event()
        self._blocked: dict[str, list[str]] = {}
        self._blocked_at = -math.inf

    @asynccontextmanager
    async def watching(self, changed: asyncio.Event) -> AsyncIterator[None]:
        """Enters once the cluster has answered for each API. Sets `changed` whenever a decision might differ."""
        self._changed = changed
        reflectors: list[Reflector[Any]] = [self._pods, self._workloads, self._pod_groups, self._claims, self._slices]
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each.run(self._api, changed, self._patience_s / 2)) for each in reflectors]
            for each in reflectors:
                await each.answered.wait()
            yield
            for task in tasks:
                task.cancel()

    def gpu_pods_on(self, node: str) -> list[JobPod]:
        """The live pods that use a GPU there, or have the label that asks us to watch them."""
        return self.job_pods.on(node)

    def with_dra_gpus(self, nodes: Mapping[str, Node]) -> dict[str, Node]:
        if not self._slices.listed:
            return {name: replace(node, slices_unknown=True) for name, node in nodes.items()}
        return dra.with_slices(nodes, self._slices.items.values())

    def busy(
        self, nodes: Mapping[str, Node], taken_at: Mapping[str, float], reserved: Set[str] = frozenset()
    ) -> dict[str, bool]:
        """For every node, or for none while pods cannot be watched.

        `taken_at` tells since when runs have had their nodes, the least needed first. Waiting work gets no node that
        is `reserved`.
        """
        if not self._pods.current:
            return {}
        now = time.time()
        horizon = min([now, *taken_at.values()]) - self._patience_s  # what happened before this no longer matters
        self._note_occupied(now, horizon)
        if not (waiting := self._waiting(horizon)):
            return {name: name in self._occupied for name in nodes}

        # A gang that could not start may be able to, once another node that it can use has emptied.
        freed = sorted(((when, name) for name, when in self._freed_at.items() if name in nodes), reverse=True)
        schedulable_since = {
            id(pending): max(
                pending.first_seen,
                next((when for when, n in freed if may_run_on(pending.placement, nodes[n], pending.queued)), horizon),
            )
            for pending in waiting
        }

        in_order = [*sorted(nodes.keys() - taken_at.keys()), *(name for name in taken_at if name in nodes)]
        unavailable = self._occupied | reserved
        free = [nodes[name] for name in in_order if name not in unavailable and _could_take_work(nodes[name])]

        # Work that leaves unused a node that was given up for it waits for something else, and gets no more from runs.
        given_up = {name: when for name, when in self._given_up_at.items() if when < now - self._patience_s / 2}
        unused = [node for node in free if node.name in given_up and node.name not in taken_at]
        had_room = {
            id(pending)
            for pending in waiting
            if fits_on(pending, [node for node in unused if given_up[node.name] >= schedulable_since[id(pending)]])
        }

        def may_claim(pending: PendingPod, node: Node) -> bool:
            if node.name in taken_at and (now - pending.first_seen < self._placing_s or id(pending) in had_room):
                return False
            since = max(self._given_up_at.get(node.name, horizon), schedulable_since[id(pending)])
            return since > taken_at.get(node.name, now) - self._patience_s

        if taken_at and any(now - pending.first_seen < self._placing_s for pending in waiting):
            asyncio.get_running_loop().call_later(self._placing_s, self._changed.set)
        wanted = wanted_nodes(waiting, free, may_claim)
        return {name: name in self._occupied or name in wanted for name in nodes}

    def note_given_up(self, node: str) -> None:
        """The work that wanted it gets its time to move in."""
        self._given_up_at[node] = time.time()

    async def blocked_daemon_sets(self, quarantined: Mapping[str, Node]) -> dict[str, list[str]]:
        recent = time.time() - self._blocked_at < self._patience_s
        if quarantined and not (recent and quarantined.keys() <= self._blocked.keys()):
            try:
                daemon_sets = await self._api.list(kube.DAEMON_SETS)
            except kube.ApiError as error:
                log.warning("Cannot tell which DaemonSets the taint blocks: %s", error)
                daemon_sets = []
            self._blocked = {name: blocked_daemon_sets(daemon_sets, node) for name, node in quarantined.items()}
            self._blocked_at = time.time()
        return self._blocked

    def _summarize_pod(self, body: Json) -> GpuPod | None:
        pod = gpu_pod_of(body, self._gpus, _first_seen(body, self._pods))
        if has_watch_label(body) or (pod and pod.uses_gpus(self._claims.items)):
            self.job_pods.see(body)
        else:
            self.job_pods.deleted((body["metadata"]["namespace"], body["metadata"]["name"]))
        return None if body.get("status", {}).get("phase") == "Failed" else pod

    def _note_occupied(self, now: float, horizon: float) -> None:
        occupied = {pod.node for pod in self._pods.items.values() if pod.node and pod.uses_gpus(self._claims.items)}
        self._freed_at = _after(horizon, self._freed_at) | dict.fromkeys(self._occupied - occupied, now)
        self._given_up_at = _after(horizon, self._given_up_at)
        self._occupied = occupied

    def _waiting(self, horizon: float) -> list[PendingPod]:
        """Equal pods of about the same age become one entry, so that a long backlog costs little."""
        merged: dict[Hashable, PendingPod] = {}
        groups_with_pods = set()
        for pod in self._pods.items.values():
            if pending := pod.pending(self._claims.items):
                groups_with_pods.add(pod.pod_group)
                age = int(max(pending.first_seen, horizon))
                key = (tuple(pending.devices.items()), id(pending.placement), pending.whole_node, age)
                merged[key] = replace(merged[key], count=merged[key].count + 1) if key in merged else pending
        groups = (group for key, group in self._pod_groups.items.items() if key not in groups_with_pods)
        return [*merged.values(), *(each for job in (*self._workloads.items.values(), *groups) for each in job)]


def _first_seen(body: Json, reflector: Reflector[Any]) -> float:
    """Its age tells nothing of when a gate was lifted, so that serves only for what was there before we were."""
    return (
        time.time() if reflector.listed else datetime.fromisoformat(body["metadata"]["creationTimestamp"]).timestamp()
    )


def _could_take_work(node: Node) -> bool:
    return bool(node.shows("Ready")) and any(node.allocatable.values())


def _after(horizon: float, times: Mapping[str, float]) -> dict[str, float]:
    return {name: when for name, when in times.items() if when > horizon}
