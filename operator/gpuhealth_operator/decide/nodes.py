"""Reads the fields that decisions need from a Node. Whole Nodes, with their image lists, take too much memory."""

import sys
from dataclasses import dataclass, field
from datetime import datetime
from typing import Self

from gpuhealth_operator.api import names
from gpuhealth_operator.api.fields import Json
from gpuhealth_operator.api.marks import Mark, ReleaseNote, cordon_is_ours, read_mark, read_release_note
from gpuhealth_operator.api.quantity import parse_quantity
from gpuhealth_operator.api.resources.node_health import Identity
from gpuhealth_operator.api.taint_keys import standard_key

NO_SCHEDULE = "NoSchedule"
_POOL_LABELS = (
    "kubernetes.azure.com/agentpool",
    "cloud.google.com/gke-nodepool",
    "eks.amazonaws.com/nodegroup",
    "alpha.eksctl.io/nodegroup-name",
    "karpenter.sh/nodepool",
)


@dataclass(frozen=True, slots=True)
class NodeCondition:
    status: str
    since: str = ""
    reason: str = ""
    message: str = ""


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    uid: str
    created: datetime
    version: str = field(compare=False)  # a heartbeat changes nothing else
    labels: dict[str, str]
    taints: list[Json]  # ours under their standard keys
    real_taints: list[Json]  # the same, as they are on the Node: what a pod must tolerate
    cordoned: bool
    cordon_is_ours: bool
    mark: Mark | None
    release_note: ReleaseNote | None
    hold_annotation: str | None
    deleting: bool
    conditions: dict[str, NodeCondition]
    identity: Identity
    system_uuid: str
    capacity: dict[str, int]  # of extended resources only
    allocatable: dict[str, int]
    slices_unknown: bool = False  # the cluster's ResourceSlices cannot be read

    @classmethod
    def of(cls, node: Json) -> Self:
        metadata, spec, status = node["metadata"], node.get("spec", {}), node.get("status", {})
        labels = {sys.intern(key): sys.intern(value) for key, value in metadata.get("labels", {}).items()}
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            created=datetime.fromisoformat(metadata["creationTimestamp"]),
            version=metadata["resourceVersion"],
            labels=labels,
            taints=[taint | {"key": standard_key(taint["key"])} for taint in spec.get("taints", [])],
            real_taints=spec.get("taints", []),
            cordoned=spec.get("unschedulable", False),
            cordon_is_ours=cordon_is_ours(node),
            mark=read_mark(node),
            release_note=read_release_note(node),
            hold_annotation=metadata.get("annotations", {}).get(names.HOLD_ANNOTATION),
            deleting="deletionTimestamp" in metadata,
            conditions={condition["type"]: _condition(condition) for condition in status.get("conditions", [])},
            identity=Identity(boot_id=status.get("nodeInfo", {}).get("bootID", ""), driver_version=_driver(labels)),
            system_uuid=status.get("nodeInfo", {}).get("systemUUID", ""),
            capacity=extended_resources(status.get("capacity", {})),
            allocatable=extended_resources(status.get("allocatable", {})),
        )

    def has_taint(self, key: str) -> bool:
        return bool(self.taints) and any(taint["key"] == key for taint in self.taints)

    def shows(self, condition: str, status: str = "True") -> NodeCondition | None:
        found = self.conditions.get(condition)
        return found if found and found.status == status else None

    @property
    def quarantined(self) -> bool:
        return self.has_taint(names.UNHEALTHY_TAINT)

    @property
    def machine_type(self) -> str:
        """Its instance type and node pool: two pools in one zone may be on fabrics that do not reach each other."""
        pool = next(filter(None, map(self.labels.get, _POOL_LABELS)), None)
        return ", ".join(filter(None, (self.labels.get("node.kubernetes.io/instance-type"), pool and f"pool {pool}")))


def extended_resources(amounts: dict[str, str]) -> dict[str, int]:
    return {name: int(parse_quantity(amount)) for name, amount in amounts.items() if "/" in name}


def _condition(condition: Json) -> NodeCondition:
    status, since = condition["status"], condition.get("lastTransitionTime") or ""
    if condition["type"] != names.NODE_CONDITION:
        return NodeCondition(status, since)
    return NodeCondition(status, since, condition.get("reason", ""), condition.get("message", ""))


def _driver(labels: dict[str, str]) -> str:
    """GPU feature discovery's label, or the three that its older releases set."""
    parts = (labels.get(f"nvidia.com/cuda.driver.{part}") for part in ("major", "minor", "rev"))
    return labels.get("nvidia.com/cuda.driver-version.full") or ".".join(filter(None, parts))
