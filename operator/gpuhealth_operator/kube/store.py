"""The operator's cache of cluster objects, filled by the watches and by the responses to its own writes.

A newer resourceVersion always wins, so no decision is made from a state older than our own last write.
"""

import asyncio
import logging
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Generic, Protocol, Self, TypeVar

from pydantic import ValidationError
from pydantic.alias_generators import to_camel
from pydantic_core import from_json, to_json

from gpuhealth_operator.api import names
from gpuhealth_operator.api.fields import Json, problems_in
from gpuhealth_operator.api.resources.check import Check, CheckStatus
from gpuhealth_operator.api.resources.history import HistoryStatus
from gpuhealth_operator.api.resources.node_health import CheckEntry, NodeHealth, NodeHealthStatus
from gpuhealth_operator.config import Config
from gpuhealth_operator.decide.inputs import Selections, cluster_state
from gpuhealth_operator.decide.nodes import Node
from gpuhealth_operator.decide.pod_status import AgentPod
from gpuhealth_operator.decide.state import ClusterState
from gpuhealth_operator.kube import client as kube

log = logging.getLogger(__name__)

_NEEDED_TO_DECIDE = {
    "name",
    "verdict",
    "reason",
    "message",
    "findings",
    "passed",
    "transport",
    "untested",
    "carried",
    "retest_soon",
}
_NEEDED_IN_JSON = [to_camel(name) for name in _NEEDED_TO_DECIDE]


@dataclass(frozen=True, slots=True)
class StoredCheck:
    name: str
    uid: str
    version: str = field(compare=False)
    check: Check = field(compare=False)
    without_step: Check  # what is compared: storing the step that a run has reached is no reason for another pass
    spec_error: str | None = None

    @classmethod
    def of(cls, body: Json) -> Self:
        """What a newer release wrote, or the API server could not see to be wrong, must not stop the other checks."""
        check, error = Check(metadata=body["metadata"]), None
        try:
            check.status = CheckStatus.model_validate(body.get("status", {}))
        except ValidationError as unreadable:
            log.warning("The status of check %s will be rebuilt: %s", check.name, unreadable)
        try:
            check.spec = Check.model_validate({"metadata": check.metadata, "spec": body.get("spec", {})}).spec
        except ValidationError as invalid:
            error = problems_in(invalid)
        return cls(check.name, check.metadata.uid, check.metadata.resource_version, check, _without_step(check), error)


def _without_step(check: Check) -> Check:
    run = check.status.current_run
    status = check.status.model_copy(update={"current_run": run and run.model_copy(update={"step": ""})})
    metadata = check.metadata.model_copy(update={"resource_version": ""})
    return check.model_copy(update={"metadata": metadata, "status": status})


@dataclass(frozen=True, slots=True)
class StoredRecord:
    """A GPUNodeHealth with its results packed away: as objects, those of 1,000 large nodes take over 100 MiB."""

    name: str
    uid: str
    version: str
    status: NodeHealthStatus  # its results hold only what decisions need
    packed: dict[str, bytes]  # each check's whole result
    others_metadata: Json
    created: str | None = None

    @classmethod
    def of(cls, body: Json) -> Self:
        metadata, status = body["metadata"], body.get("status", {})
        entries = status.get("checks", [])
        packed = {e["check"]: zlib.compress(to_json(e["result"]), 1) for e in entries if "result" in e}
        slim = NodeHealthStatus.model_validate(status | {"checks": [_slim(entry) for entry in entries]})
        others = _others_metadata(metadata)
        return cls(
            metadata["name"],
            metadata["uid"],
            metadata["resourceVersion"],
            slim,
            packed,
            others,
            metadata.get("creationTimestamp"),
        )

    def in_full(self, status: NodeHealthStatus) -> Json:
        """`status` as JSON, with the measurements and inventory put back into each result that is still the same."""
        whole: Json = status.to_json()
        for text in whole["checks"]:
            entry, stored = status.entry(text["check"]), self.status.entry(text["check"])
            if "result" in text and entry and stored and _key(stored) == _key(entry) and entry.check in self.packed:
                text["result"] = from_json(zlib.decompress(self.packed[entry.check]))
        return whole

    def unpacked(self) -> NodeHealth:
        status = NodeHealthStatus.model_validate(self.in_full(self.status))
        return self.without_measurements().model_copy(update={"status": status})

    def without_measurements(self) -> NodeHealth:
        metadata = {"name": self.name, "creationTimestamp": self.created}
        return NodeHealth.model_validate({"metadata": metadata, "status": self.status})


@dataclass(frozen=True, slots=True)
class StoredHistory:
    name: str
    uid: str
    version: str
    status: HistoryStatus
    others_metadata: Json

    @classmethod
    def of(cls, body: Json) -> Self:
        metadata, status = body["metadata"], HistoryStatus.model_validate(body.get("status", {}))
        return cls(metadata["name"], metadata["uid"], metadata["resourceVersion"], status, _others_metadata(metadata))


def _others_metadata(metadata: Json) -> Json:
    return {key: metadata[key] for key in ("labels", "annotations", "finalizers") if key in metadata}


def _key(entry: CheckEntry) -> tuple[object, ...]:
    """Tells one result from another: by the test that gave it, and by its content, which a withdrawal replaces."""
    result = entry.result and entry.result.model_dump(include=_NEEDED_TO_DECIDE)
    return entry.check_uid, entry.run, entry.request, entry.history[-1:], result


def _slim(entry: Json) -> Json:
    result = entry.get("result")
    return entry | {"result": {key: result[key] for key in _NEEDED_IN_JSON if key in result}} if result else entry


class Versioned(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def uid(self) -> str: ...
    @property
    def version(self) -> str: ...


Item = TypeVar("Item", bound=Versioned)


class Table(Generic[Item]):
    """The objects of one kind, by name."""

    def __init__(
        self, kind: kube.ResourceKind, parse: Callable[[Json], Item], changed: asyncio.Event, selector: str = ""
    ) -> None:
        self.kind, self.parse, self.selector = kind, parse, selector
        self.items: dict[str, Item] = {}
        self.on_change: Callable[[Item], None] = lambda _: changed.set()  # also with an item that has gone
        self._deleted: deque[str] = deque(maxlen=256)  # the answer to a write may come after the deletion's event

    def is_newer(self, metadata: Json) -> bool:
        known = self.items.get(metadata["name"])
        return known is None or int(metadata["resourceVersion"]) > int(known.version)

    def put(self, item: Item) -> Item:
        known = self.items.get(item.name)
        if (known is None or int(item.version) > int(known.version)) and item.uid not in self._deleted:
            self.items[item.name] = item
            if item != known:
                self.on_change(item)
        return item

    def see(self, body: Json) -> Item:
        return self.put(self.parse(body))

    def see_if_newer(self, body: Json) -> None:
        """Our own writes come back twice, as the answer and as an event."""
        if self.is_newer(body["metadata"]):
            self.see(body)

    def forget(self, name: str, uid: str) -> None:
        self._deleted.append(uid)
        if (known := self.items.get(name)) and known.uid == uid:
            del self.items[name]
            self.on_change(known)

    async def compare_with(self, api: kube.Kube) -> dict[str, str]:
        """Forgets what has gone: the list that follows a gap in a watch says nothing of what it lacks.

        Returns the name and uid of all that exists.
        """
        existing: dict[str, str] = {}
        version = 0
        async for page in api.pages(self.kind, kube.METADATA_ONLY, labelSelector=self.selector):
            existing |= {item["metadata"]["name"]: item["metadata"]["uid"] for item in page["items"] or []}
            version = int(page["metadata"]["resourceVersion"])
        for item in list(self.items.values()):
            if existing.get(item.name) != item.uid and int(item.version) <= version:
                self.forget(item.name, item.uid)
        return existing


class Store:
    def __init__(self, namespace: str) -> None:
        self.changed = asyncio.Event()
        self.relisted = asyncio.Event()
        own_pods = ",".join([names.RUN_LABEL, *(f"{key}={value}" for key, value in names.AGENT_LABELS.items())])
        self.checks = Table(kube.CHECKS, StoredCheck.of, self.changed)
        self.records = Table(kube.NODE_HEALTHS, StoredRecord.of, self.changed)
        self.histories = Table(kube.NODE_HISTORIES, StoredHistory.of, self.changed)
        self.nodes = Table(kube.NODES, Node.of, self.changed)
        self.pods = Table(kube.PODS.within(namespace), AgentPod.of, self.changed, own_pods)
        self.tables = (self.checks, self.records, self.histories, self.nodes, self.pods)

    def statuses(self) -> dict[str, NodeHealthStatus]:
        return {name: stored.status for name, stored in self.records.items.items()}

    def cluster_state(
        self, config: Config, nodes: Mapping[str, Node], now: datetime, selections: Selections | None = None
    ) -> ClusterState:
        histories = {name: stored.status for name, stored in self.histories.items.items()}
        checks = [(stored.check, stored.spec_error) for _, stored in sorted(self.checks.items.items())]
        return cluster_state(now, config, nodes, self.statuses(), histories, checks, selections)
