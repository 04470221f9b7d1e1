"""What was found and what was measured: the words that probes, verdicts, statuses and reports share."""

from enum import StrEnum

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel
from pydantic.dataclasses import dataclass

from gpuhealth.model.codes import Code, Scope, Severity
from gpuhealth.model.probes import Metric, Probe


class Model(BaseModel):
    """snake_case in Python, camelCase in JSON. Unknown fields are ignored, so that newer data still opens."""

    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True, allow_inf_nan=False)

    def to_json(self) -> dict[str, object]:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


class Backend(StrEnum):
    NCCL = "nccl"
    GLOO = "gloo"


@dataclass(slots=True, kw_only=True, config=Model.model_config)
class Measurement:
    # Not a Model, which takes six times the memory: a run holds over a hundred of these for each node.
    metric: Metric
    value: float  # in metric.unit
    expected: float | None = None  # the peers' median, the spec's threshold, or the floor for known hardware
    gpu: int | None = None
    peer_gpu: int | None = None
    nic: str | None = None
    size_bytes: int | None = None


class Part(Model):
    """The thing to reseat or replace."""

    gpu: int | None = None  # as nvidia-smi numbers it
    uuid: str | None = None
    pci: str | None = None
    serial: str | None = None  # of the GPU's board
    nic: str | None = None
    domain: str | None = None  # a rack: a value of the topology label
    setting: str | None = None  # a variable or a library

    def __str__(self) -> str:
        address = ", ".join(filter(None, (self.uuid, self.pci)))
        gpu = "" if self.gpu is None else f"GPU {self.gpu}"
        if self.nic:
            address = ", ".join(filter(None, (self.pci, gpu and f"serves {gpu}")))
        device = f"NIC {self.nic}" if self.nic else gpu or (self.pci and "GPU") or ""  # a missing GPU has no index
        device += f" ({address})" if device and address else ""
        return ", ".join(filter(None, (device, self.domain, self.setting)))


def is_same_part(one: Part | None, other: Part | None) -> bool:
    """By the best name that both have: the kernel's log gives only an address, and indexes shift when a GPU is lost."""
    if one and other:
        for name in ("uuid", "pci", "nic"):
            if getattr(one, name) and getattr(other, name):
                return bool(getattr(one, name) == getattr(other, name))
        if one.gpu is not None and not (one.nic or other.nic):
            return one.gpu == other.gpu
    return one == other


class Finding(Model):
    code: Code
    severity: Severity
    scope: Scope
    nodes: list[str]
    message: str  # one sentence that stands alone
    node_count: int | None = None  # set where `nodes` was cut short
    part: Part | None = None
    probe: Probe | None = None  # the probe that showed it, and so the one that can clear it
    metric: Metric | None = None
    measured: float | None = None
    expected: float | None = None
    shared_codes: list[Code] | None = None  # on a WidespreadFailure: what the nodes showed
    evidence: list[str] = []  # the proof, a sentence each
    next_step: str = ""  # by default the code's

    def model_post_init(self, _context: object) -> None:
        self.next_step = self.next_step or self.code.next_step

    @property
    def convicts(self) -> bool:
        return self.severity is Severity.ERROR and self.scope.is_within_node

    def abridged(self, most_nodes: int = 16) -> "Finding":
        """A copy small enough to store with every node that it names."""
        if len(self.nodes) <= most_nodes:
            return self
        return self.model_copy(
            update={"nodes": self.nodes[:most_nodes], "node_count": self.node_count or len(self.nodes)}
        )

    def rank(self) -> tuple[bool, bool, bool]:
        """Sorts the worst first."""
        return (self.severity is not Severity.ERROR, not self.convicts, not self.code.is_hard_fault)
