"""The GPUNodeHealth resource: the present state of one node. Its past faults are in its GPUNodeHistory."""

from enum import StrEnum
from typing import Annotated

from pydantic import AwareDatetime

from gpuhealth.model.burn_in import BurnIn
from gpuhealth.model.findings import Backend
from gpuhealth.model.results import NodeResult, Verdict
from gpuhealth_operator.api.fields import Metadata, Resource
from gpuhealth_operator.api.resources.jobs import JobsStatus
from gpuhealth_operator.api.resources.quarantine import ANY_OBJECT, RepairStatus, Suspicion
from gpuhealth_operator.api.resources.quarantine import Conviction as Conviction
from gpuhealth_operator.api.resources.quarantine import Identity as Identity
from gpuhealth_operator.api.resources.quarantine import Quarantine as Quarantine
from gpuhealth_operator.api.resources.quarantine import QuarantineState as QuarantineState
from gpuhealth_operator.api.resources.quarantine import Release as Release
from gpuhealth_operator.api.resources.sighting import Sighting
from gpuhealth_operator.api.stored import Readable, Stored


class Cause(StrEnum):
    """Why a node is due."""

    REQUESTED = "Requested"  # a new check, changed probe inputs, a rerun or a tick
    NODE_JOINED = "NodeJoined"
    NODE_REBOOTED = "NodeRebooted"
    DRIVER_CHANGED = "DriverChanged"
    NODE_CONDITION = "NodeCondition"
    RECHECK = "Recheck"
    RETRY = "Retry"
    DOUBTED = "Doubted"
    SUSPECTED = "Suspected"
    DEVICES_MISSING = "DevicesMissing"
    JOB_FAILED = "JobFailed"
    LEMON = "Lemon"


class Waiting(Stored):
    reason: str
    """Busy, Cordoned, NotReady and so on."""
    message: str
    """The same, as a sentence."""
    since: AwareDatetime
    """When the wait began."""
    skipped: bool = False
    """The check no longer waits for the node, which stays due."""


class HeldFor(Stored):
    request: str
    """A node is held once for each request."""
    until: AwareDatetime
    """When the hold ends, or ended."""
    applied: bool = False
    """The taint has been seen on the node, so if it is gone, someone removed it."""


class PastTest(Stored):
    time: AwareDatetime
    """When it ended."""
    verdict: Verdict
    """Its verdict."""
    reason: str = ""
    """Its worst finding's code."""


class BurnInProgress(Stored):
    request: str
    """The digest of the request that it is for. Another one starts from the beginning."""
    so_far: Annotated[BurnIn, ANY_OBJECT]
    """The seconds done, and their readings."""


class CheckEntry(Stored):
    check: str
    """The check's name."""
    check_uid: str = ""
    """Tells a check from an earlier one of the same name."""
    verdict: Verdict | None = None
    """The last test's verdict, or Skipped if the node is skipped and was not Unhealthy. Unset before any test."""
    reason: str = ""
    """A finding's code, or why the node was skipped."""
    message: str = ""
    """The same, as a sentence."""
    waiting: Waiting | None = None
    """Why the node is due and not being tested."""
    hold: HeldFor | None = None
    """Set if the node has been held since its last test."""
    request: str = ""
    """A digest of the last test's settings, rerun annotation and scheduled time."""
    inputs: str = ""
    """A digest of the last test's settings alone."""
    run: str = ""
    """The run that the last test was part of."""
    cause: Cause | None = None
    """Why the last test was run."""
    backend: Backend | None = None
    """The last test's backend."""
    last_test_time: AwareDatetime | None = None
    """When the last test ended."""
    last_conclusive_time: AwareDatetime | None = None
    """When a test last ended Healthy, Degraded or Unhealthy."""
    identity: Identity = Identity()
    """The boot and driver that were tested."""
    conditions_seen: list[str] = []
    """The triggering node conditions that were present at the last test."""
    inconclusive_in_a_row: int = 0
    """How many tests in a row were Inconclusive. It limits retries."""
    doubted: bool = False
    """It is due for a test: it did badly as a partner, or was excused for a fault that the fleet does not share."""
    result: Annotated[Readable[NodeResult] | None, ANY_OBJECT] = None
    """The last test in full, as one of the nodes that `gpuhealth check --json` prints."""
    burn_in: BurnInProgress | None = None
    """A burn-in that has not ended. After an interruption, the next run goes on from here."""
    history: list[PastTest] = []
    """The last few tests, oldest first."""


class NodeHealthStatus(Stored):
    verdict: Verdict | None = None
    """The worst entry's verdict. Unhealthy where only a deleted check's conviction is left."""
    reason: str = ""
    """That entry's reason."""
    message: str = ""
    """That entry's message."""
    last_conclusive_time: AwareDatetime | None = None
    """When any check last reached a verdict of Healthy, Degraded or Unhealthy."""
    checks: list[CheckEntry] = []
    """One entry for each check that selects the node."""
    suspicion: Suspicion | None = None
    """Set while there is a reason to doubt the node. It is held, and tested first when it is idle."""
    quarantine: Quarantine | None = None
    """Set while the node has a proven fault."""
    repair: RepairStatus | None = None
    """Set while a quarantined node is handed to a remediator, or waits to be."""
    jobs: JobsStatus | None = None
    """The jobs that failed on the node, where a check has triggers.jobFailed."""
    watched: list[Sighting] = []
    """What the node's watcher has found and still reports, apart from applications' own errors."""
    observed: list[str] = []
    """Digests of the last few observations other than tests, so that none counts twice."""
    releases: list[Release] = []
    """The last few quarantines that ended, oldest first."""
    cleared: list[Release] = []
    """The last few faults that ended without lifting a taint: one of several, or one that was never applied."""
    node_uid: str = ""
    """Tells the node from an earlier one of the same name."""
    identity: Identity = Identity()
    """The node's present boot and driver."""
    identity_change_time: AwareDatetime | None = None
    """When that last changed."""
    devices: dict[str, int] = {}
    """The most of each GPU and NIC resource that the node has offered."""
    devices_missing_since: AwareDatetime | None = None
    """Since when the node has offered fewer GPUs or NICs than expected."""
    gpus_seen: int = 0
    """How many GPUs the last test found. It tells whole GPUs from time slices."""
    devices_lost: list[str] = []
    """The resources that the node has offered and lost, until it has them again and is released."""
    in_device_outage: bool = False
    """Most nodes lack the same resource. The grace period starts again when that ends."""

    @property
    def convictions(self) -> list[Conviction]:
        return self.quarantine.convictions if self.quarantine else []

    @property
    def is_held_as_suspect(self) -> bool:
        return bool(self.suspicion and self.suspicion.state.is_marked)

    def end_of(self, fault: Conviction) -> Release | None:
        return next((each for each in (*self.releases, *self.cleared) if fault.id in each.faults), None)

    def entry(self, check: str) -> CheckEntry | None:
        for entry in self.checks:  # a generator would double the cost, which each pass pays for every node
            if entry.check == check:
                return entry
        return None


class NodeHealth(Resource):
    """The test results and quarantine of the node of the same name. Only the operator writes it."""

    metadata: Metadata
    status: NodeHealthStatus = NodeHealthStatus()
    """The node's verdicts and quarantine."""

    @property
    def name(self) -> str:
        return self.metadata.name
