"""Writes decisions to the API server. A write fails if what it was decided from has changed.

A node's record is written before the Node and its history, so that an operator that takes over can finish the change.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from datetime import datetime
from typing import Any, TypeVar

from gpuhealth_operator.api import names
from gpuhealth_operator.api.fields import Json
from gpuhealth_operator.api.resources.check import Check, CheckStatus
from gpuhealth_operator.api.resources.history import HistoryStatus
from gpuhealth_operator.api.resources.node_health import NodeHealthStatus
from gpuhealth_operator.clock import timestamp
from gpuhealth_operator.decide.cache import DecisionCache, differing
from gpuhealth_operator.decide.manifests.json_patch import as_json_patch
from gpuhealth_operator.decide.manifests.node_patches import condition_patch, has_same_marks, marks_patch
from gpuhealth_operator.decide.manifests.platform_taints import with_platform_taints
from gpuhealth_operator.decide.nodes import Node
from gpuhealth_operator.decide.pod_status import AgentPod
from gpuhealth_operator.decide.quarantine.history import expired_histories
from gpuhealth_operator.decide.records import Decision
from gpuhealth_operator.decide.scheduling.requests import NO_RECORD
from gpuhealth_operator.decide.state import ClusterState
from gpuhealth_operator.decide.status.events import Event, check_events, node_events
from gpuhealth_operator.decide.status.limits import clipped
from gpuhealth_operator.kube import client as kube
from gpuhealth_operator.kube.store import Store, StoredHistory, StoredRecord, Table, Versioned
from gpuhealth_operator.kube.unwritten import unwritten_nodes

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Stored = TypeVar("Stored", bound=Versioned)

AT_ONCE = 8
REFUSED_S = 30
# Only we write records, so the API server is spared working out who owns each of their fields.
_NO_FIELD_OWNERS: Json = {"managedFields": [{}]}


class Writer:
    def __init__(self, api: kube.Kube, store: Store, taint_prefix: str = "") -> None:
        self._taint_prefix = taint_prefix
        self.writes = 0  # tried
        self.errors = 0  # of those, other than conflicts
        self.refusals: dict[str, str] = {}
        self._retry_at: dict[str, float] = {}
        self._api, self._store = api, store
        self._cache = DecisionCache()

    async def each(self, write: Callable[[Item], Awaitable[None]], items: Iterable[Item]) -> bool:
        """Returns whether all went well. One object's trouble holds up no other."""
        queue, failures = iter(items), []

        async def work() -> None:
            for item in queue:
                try:
                    await write(item)
                except kube.ApiError as error:
                    failures.append(error)
                except Exception as error:
                    log.exception("Cannot write %s.", item)
                    failures.append(kube.ApiError(0, repr(error)))

        async with asyncio.TaskGroup() as group:
            for _ in range(AT_ONCE):
                group.create_task(work())
        if errors := [error for error in failures if error.status not in (404, 409)]:
            self.errors += len(errors)
            log.warning("%d writes failed. The first: %s", len(errors), errors[0])
        return not failures

    async def converge_all(self, cluster: ClusterState, decision: Decision) -> bool:
        """Writes every record, Node and history. Returns whether the records and Nodes now match the decision."""
        records, histories = dict(self._store.records.items), dict(self._store.histories.items)
        behind = unwritten_nodes(cluster, decision, records, self._cache, also=self.refusals.keys())
        unsaved = set(behind)

        async def converge_node(name: str) -> None:
            record = await self._converge_record(cluster, name, records.get(name), decision.records.get(name))
            unsaved.discard(name)
            if node := cluster.nodes.get(name):
                await self._converge_node(cluster, node, record)

        async def converge_history(name: str) -> None:
            await self._converge_history(name, histories.get(name), decision.histories.get(name))

        settled = await self.each(converge_node, behind)
        changed = differing(cluster.histories, decision.histories) & decision.histories.keys()
        await self.each(converge_history, [*(changed - unsaved), *expired_histories(cluster.histories, cluster.nodes)])
        return settled

    async def _converge_record(
        self, cluster: ClusterState, name: str, stored: StoredRecord | None, record: NodeHealthStatus | None
    ) -> NodeHealthStatus:
        node = cluster.nodes.get(name)
        if stored and (node is None or stored.status.node_uid not in ("", node.uid)):  # gone, or an earlier node's
            await self._write(
                self._store.records,
                stored,
                self._api.delete(kube.NODE_HEALTHS, name, preconditions={"uid": stored.uid}),
                gone=True,
            )
            stored = None
        if node and record and (stored is None or record != stored.status):
            await self._save_record(node, stored, record)
            events = node_events(stored.status if stored else NO_RECORD, record, {o.name for o in cluster.requests})
            await self._post(events, {"apiVersion": "v1", "kind": "Node", "name": name, "uid": node.uid}, cluster.now)
        return record or NO_RECORD

    async def _converge_node(self, cluster: ClusterState, node: Node, record: NodeHealthStatus) -> None:
        try:
            await self._mark(node, self._marks_patch(cluster, node, record))
        except kube.ApiError as error:
            if error.status != 409 or not await self._mark_beside_others(cluster, node, record):
                raise
        if patch := condition_patch(node, record, cluster.now):
            request = self._api.patch(kube.NODES, node.name, patch, "status", "strategic-merge")
            await self._write(self._store.nodes, node, request)

    async def _converge_history(self, name: str, stored: StoredHistory | None, history: HistoryStatus | None) -> None:
        table = self._store.histories
        if stored and not history:
            await self._write(
                table, stored, self._api.delete(table.kind, name, preconditions={"uid": stored.uid}), True
            )
        elif history and (not stored or history != stored.status):
            metadata = {"name": name} | (stored.others_metadata | {"resourceVersion": stored.version} if stored else {})
            body = {"apiVersion": names.API_VERSION, "kind": names.NODE_HISTORY_KIND, "metadata": metadata}
            send = self._api.replace if stored else self._api.create
            known = stored or StoredHistory(name, "", "0", history, {})
            await self._write(table, known, send(table.kind, body | {"status": history.to_json()}))
            _share_status(table, name, history)

    async def save_status(self, check: Check, status: CheckStatus, now: datetime) -> None:
        if status == check.status:
            return
        uid = check.metadata.uid
        patch = [
            {"op": "test", "path": "/metadata/uid", "value": uid},
            {"op": "add", "path": "/status", "value": status.to_json()},
        ]
        try:
            self._store.checks.see(await self._api.patch(kube.CHECKS, check.name, patch, "status", "json"))
        except kube.ApiError as error:
            if error.status == 404:
                self._store.relisted.set()
            raise
        about = {"apiVersion": names.API_VERSION, "kind": names.CHECK_KIND, "name": check.name, "uid": uid}
        await self._post(check_events(check.status, status), about, now)

    async def delete_pod(self, pod: AgentPod) -> None:
        """Where the node has gone, no kubelet will confirm that the pod has."""
        orphaned = pod.node not in self._store.nodes.items
        if pod.deleted and not orphaned:
            return
        pods, options = self._store.pods, {"gracePeriodSeconds": 0} if orphaned else {}
        answer = await self._api.delete(pods.kind, pod.name, preconditions={"uid": pod.uid}, **options)
        if answer and answer["metadata"].get("deletionGracePeriodSeconds"):
            pods.see(answer)
        else:
            pods.forget(pod.name, pod.uid)

    def _marks_patch(self, cluster: ClusterState, node: Node, record: NodeHealthStatus) -> Json | None:
        patch = marks_patch(node, record, cluster.requests_of(node.name), cluster.now)
        return with_platform_taints(patch, node, self._taint_prefix)

    async def _mark_beside_others(self, cluster: ClusterState, node: Node, record: NodeHealthStatus) -> bool:
        """A Node that others write often is out of date by every decision. Returns whether it is now marked."""
        body = await self._api.get(kube.NODES, node.name)
        if not body or not has_same_marks(node, current := self._store.nodes.see(body)):
            return False
        if patch := self._marks_patch(cluster, current, record):
            request = self._api.patch(kube.NODES, node.name, as_json_patch(patch, body), style="json")
            try:
                await self._write(self._store.nodes, current, request)
            except kube.ApiError as error:
                if error.status == 422:  # one of its tests failed
                    return False
                raise
        return True

    async def _mark(self, node: Node, patch: Json | None) -> None:
        """A site's own admission policy may refuse. That is reported, and not tried again at once."""
        if patch and time.monotonic() < self._retry_at.get(node.name, 0):
            return
        self.refusals.pop(node.name, None)
        self._retry_at.pop(node.name, None)
        try:
            if patch:
                await self._write(self._store.nodes, node, self._api.patch(kube.NODES, node.name, patch))
        except kube.ApiError as error:
            if error.status in (400, 403, 422):
                self.refusals[node.name] = clipped(str(error), 500)
                self._retry_at[node.name] = time.monotonic() + REFUSED_S
            raise

    async def _save_record(self, node: Node, stored: StoredRecord | None, record: NodeHealthStatus) -> None:
        owner = {"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid}
        metadata: Json = {"name": node.name, "ownerReferences": [owner]}
        body: Json = {"apiVersion": names.API_VERSION, "kind": names.NODE_HEALTH_KIND, "metadata": metadata}
        if stored:
            metadata |= stored.others_metadata | {"resourceVersion": stored.version} | _NO_FIELD_OWNERS
            request = self._api.replace(kube.NODE_HEALTHS, body | {"status": stored.in_full(record)})
        else:
            request = self._api.create(kube.NODE_HEALTHS, body | {"status": record.to_json()})
        await self._write(self._store.records, stored or node, request)
        _share_status(self._store.records, node.name, record)

    async def _write(
        self, table: Table[Stored], known: Versioned, request: Awaitable[Json | None], gone: bool = False
    ) -> None:
        """If what we knew was out of date, reads it again for the next decision."""
        self.writes += 1
        try:
            answer = await request
        except kube.ApiError as error:
            if error.status in (404, 409):
                if current := await self._api.get(table.kind, known.name):
                    table.see(current)
                else:
                    table.forget(known.name, known.uid)
            raise
        if answer and not gone:
            table.see_if_newer(answer)
        else:
            table.forget(known.name, known.uid)

    async def _post(self, events: Iterable[Event], about: Json, now: datetime) -> None:
        """An Event that cannot be posted is still logged."""
        stamp = timestamp(now)
        for event in events:
            log.info("%s %s: %s: %s", about["kind"], about["name"], event.reason, event.message)
            body = {
                "metadata": {"name": f"{about['name'][:200].rstrip('.-')}.{secrets.token_hex(8)}"},
                "involvedObject": about,
                "type": event.type,
                "reason": event.reason,
                "message": clipped(event.message, 1000),
                "source": {"component": names.FIELD_MANAGER},
                "firstTimestamp": stamp,
                "lastTimestamp": stamp,
                "count": 1,
            }
            try:
                await self._api.create(kube.EVENTS, body)
            except kube.ApiError as error:
                log.warning("Cannot post an Event: %s", error)


def _share_status(table: Table[Any], name: str, decided: NodeHealthStatus | HistoryStatus) -> None:
    """The decision is held until all its writes end. When a whole fleet fails, equal copies would set the peak."""
    if (stored := table.items.get(name)) and stored.status == decided:
        table.items[name] = replace(stored, status=decided)
