"""A pass reads the whole fleet, so only a change that gives it something to do asks for one."""

import asyncio
import itertools
from dataclasses import replace

import pytest

from gpuhealth_operator.decide.pod_status import AgentPod
from gpuhealth_operator.runs.manager import Runs
from tests.operator.scene import START
from tests.operator.world import World


class Running:
    """A run on four nodes whose pods exist."""

    def __init__(self):
        world = World(4)
        cluster, decision = world.settle()
        self.store, self.runs = world.store, Runs(world.api, world.store, None, world.config.agent)
        self._cluster, self._versions = replace(cluster, records=decision.records), itertools.count(1)
        self._due = decision.due["check"]

    async def start(self):
        await self.reconcile()
        (self.active,) = self.runs._active.values()
        self.participants = self.active.run.participants
        return [self.wakes(node) for node in self.participants]

    async def reconcile(self):
        return await self.runs.reconcile(self._cluster.requests[0], self._cluster, self._due)

    def wakes(self, node, gone=False, **fields):
        name = self.participants[node].pod
        pod = AgentPod(name, name, str(next(self._versions)), self.active.run.id, node, None, None, None)
        self.store.changed.clear()
        if gone:
            self.store.pods.forget(name, name)
        else:
            self.store.pods.put(replace(pod, **fields))
        return self.store.changed.is_set()


@pytest.fixture
def running():
    return Running()


async def test_a_pod_asks_for_a_pass_only_if_no_run_wants_it(running):
    assert not any(await running.start())
    assert not running.wakes("node1", address="10.0.0.1")
    assert running.wakes("node1", name="another")
    assert running.wakes("node1", run="an earlier one")
    running.active.run.withdraw("node2", "a job needs it")
    assert running.wakes("node2", address="10.0.0.2")
    assert running.wakes("node2", gone=True)


async def test_the_next_run_waits_for_no_pause_once_the_last_pod_has_gone(running):
    await running.start()
    running.active.recorded_at = float("inf")
    assert running.wakes("node1", address="10.0.0.1"), "it has yet to be deleted"
    assert not running.wakes("node1", deleted=START)
    assert [running.wakes(f"node{number}", gone=True) for number in (1, 2, 3)] == [False] * 3
    assert not running.runs.stalled.is_set()
    assert running.wakes("node4", gone=True)
    assert running.runs.stalled.is_set()
    running.runs.stalled.clear()
    assert (await running.reconcile()).current is None
    assert running.runs.stalled.is_set()


async def test_a_run_that_is_recorded_with_no_pod_left_asks_for_a_pass(running):
    await running.start()
    assert not any(running.wakes(node, gone=True) for node in running.participants)
    running.active.task = asyncio.current_task()
    running.runs.status_written(running.active.run.request, {running.active.run.id})
    assert running.store.changed.is_set()


def test_a_stored_step_is_kept_but_asks_for_no_pass(running):
    store, versions = running.store, itertools.count(1000)

    def wakes(spec=None, **run):
        status = {"currentRun": {"id": "a", "startTime": START.isoformat(), "nodes": 4, "step": "one"} | run}
        metadata = {"name": "other", "uid": "u", "resourceVersion": str(next(versions))}
        store.changed.clear()
        store.checks.see({"metadata": metadata, "spec": spec or {}, "status": status})
        return store.changed.is_set()

    assert wakes()
    assert not wakes(step="two")
    assert store.checks.items["other"].check.status.current_run.step == "two"
    assert wakes(id="b")
    assert wakes({"suspend": True}, id="b")
