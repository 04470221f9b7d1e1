"""Finds slow parts within a node, by comparing each measurement with those of the same hardware."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from statistics import median_high
from typing import NamedTuple

from gpuhealth.campaign.node_state import NodeState
from gpuhealth.campaign.plan import Plan
from gpuhealth.model.codes import Severity
from gpuhealth.model.findings import Backend, Finding, Measurement, Part
from gpuhealth.model.probes import Metric, Probe
from gpuhealth.rules.builder import FindingBuilder
from gpuhealth.rules.speed import SOLID_MEASUREMENTS, Baseline, peer_baseline

FEWEST_PEERS = 3
MANY_PEERS = 16
ENOUGH_PEERS = 500
RETESTS = 2


class NodeReading(NamedTuple):
    node: str
    probe: Probe
    measurement: Measurement  # its value is the best so far


class SlowMeasurement(NamedTuple):
    measurement: Measurement
    baseline: Baseline
    values: list[float]


class SpeedComparison:
    """The measurements of all nodes, grouped with their peers, and what retests have added."""

    def __init__(self, states: Iterable[NodeState], plan: Plan) -> None:
        self._plan = plan
        # By node and probe. These are copies, in which it keeps the best value so far and what is expected.
        self.measurements: dict[str, dict[Probe, list[Measurement]]] = {}
        peers = defaultdict(list)
        for state in states:
            own = {probe: [copy(each) for each in group] for probe, group in state.measurements.items()}
            self.measurements[state.name] = own
            for key, probe, measurement in _keyed(state, own):
                peers[key].append(NodeReading(state.name, probe, measurement))
        self._groups = list(peers.values())
        self._repeats: dict[int, list[float]] = {}  # by the measurement's identity

    def add(self, node: str, probe: Probe, again: Sequence[Measurement]) -> None:
        values = {(m.metric, m.gpu, m.peer_gpu): m.value for m in again if m.metric.slow and m.value > 0}
        for measurement in self.measurements[node][probe]:
            if value := values.get((measurement.metric, measurement.gpu, measurement.peer_gpu)):
                self._repeats.setdefault(id(measurement), [measurement.value]).append(value)
                measurement.value = max(measurement.value, value)

    def judge(self) -> tuple[dict[tuple[str, Probe], list[SlowMeasurement]], set[tuple[str, Probe]]]:
        """What is slow, and what to measure again."""
        too_slow = defaultdict(list)
        again = set()
        for group in self._groups:
            if (baseline := self._baseline(group)) is None:
                continue
            for reading in group:
                reading.measurement.expected = baseline.expected
            slow = [each for each in group if each.measurement.value < baseline.slow_under]
            if slow and slow[0].measurement.metric.slow:
                for node, probe, measurement in slow:
                    too_slow[node, probe].append(SlowMeasurement(measurement, baseline, self._values(measurement)))
                # A few peers, measured once, cannot show how much measurements vary.
                again |= {(each.node, each.probe) for each in (group if len(group) < MANY_PEERS else slow)}
        return too_slow, again

    def _values(self, measurement: Measurement) -> list[float]:
        return self._repeats.get(id(measurement)) or [measurement.value]

    def _baseline(self, group: Sequence[NodeReading]) -> Baseline | None:
        metric, limits = group[0].measurement.metric, self._plan.thresholds
        if minimum := limits.minimum_for(metric):
            return Baseline.required(minimum)
        if len(group) < FEWEST_PEERS or self._plan.backend is Backend.GLOO:  # gloo here only times the CPU
            return None
        fraction = limits.fraction_for(metric)
        sample = group[:: len(group) // ENOUGH_PEERS | 1]  # an odd step visits every GPU position
        series = [self._values(each.measurement) for each in sample]
        expected = median_high(map(max, series))
        healthy = [value for values in series if max(values) >= fraction * expected for value in values]
        lagging = [values for values in series if max(values) < fraction * expected]
        return peer_baseline(expected, fraction, healthy, lagging, solid=len(healthy) >= SOLID_MEASUREMENTS)


def _keyed(
    state: NodeState, by_probe: Mapping[Probe, Sequence[Measurement]]
) -> Iterator[tuple[tuple[object, ...], Probe, Measurement]]:
    """Measurements with one key ought to be equal. A GPU's siblings are its peers where its slot does not matter."""
    gpus = state.inventory.gpus
    kinds = {gpu.index: (gpu.model, gpu.power_limit_watts) for gpu in gpus}
    slots = {gpu.index: gpu.max_pcie_width for gpu in gpus}
    links = state.inventory.links()
    narrowest = min(filter(None, slots.values()), default=None)
    for probe, measurements in by_probe.items():
        for m in measurements:
            if m.value <= 0:
                continue
            if m.metric.same_in_every_slot and m.gpu is not None:
                yield (m.metric, kinds.get(m.gpu)), probe, m
            elif m.gpu is None:
                yield (m.metric, state.hardware_class, len(state.gpus), narrowest), probe, m
            else:
                ends = (m.gpu, m.peer_gpu)
                place = (m.gpu, slots.get(m.gpu)) if m.peer_gpu is None else links.get((m.gpu, m.peer_gpu), ends)
                yield (m.metric, state.hardware_class, place), probe, m


def slow_findings(state: NodeState, probe: Probe, slow: Sequence[SlowMeasurement]) -> Iterator[Finding]:
    """One finding for each part."""
    by_gpu = defaultdict(list)
    for each in slow:
        by_gpu[each.measurement.gpu if each.measurement.peer_gpu is None else _common_gpu(slow)].append(each)
    for gpu, same in by_gpu.items():
        worst = min(same, key=lambda each: each.measurement.value / each.baseline.expected)
        yield _finding(state.name, probe, None if gpu is None else state.inventory.gpu(gpu).part(), worst, same)


def _common_gpu(slow: Sequence[SlowMeasurement]) -> int | None:
    """The one GPU that every slow copy passed through. Between just two, either might be at fault."""
    common = set.intersection(*({each.measurement.gpu, each.measurement.peer_gpu} for each in slow))
    return common.pop() if len(common) == 1 else None


def _finding(
    node: str, probe: Probe, part: Part | None, worst: SlowMeasurement, same: Sequence[SlowMeasurement]
) -> Finding:
    metric, measured, expected = worst.measurement.metric, worst.measurement.value, worst.baseline.expected
    code = metric.slow
    assert code is not None  # other metrics are never judged slow
    proven = len(worst.values) > RETESTS and measured < worst.baseline.proven_under
    evidence = [f"Best of {len(worst.values)} attempts; the worst gave {metric.in_words(min(worst.values))}."]
    if worst.measurement.peer_gpu is not None:
        cells = [f"{each.measurement.gpu} to {each.measurement.peer_gpu}" for each in same]
        evidence.append(f"Slow copies: GPU {', '.join(cells[:16])}.")
    about = FindingBuilder(node, probe, part)
    predicate = f"is slow at {metric.activity}: {metric.against(measured, expected)}"
    finding = (about.error if proven else about.warning)(code, predicate, *evidence)
    return finding.model_copy(update={"metric": metric, "measured": measured, "expected": expected})


def unless_a_setting(finding: Finding, others: Sequence[Finding]) -> Finding:
    """A node whose NCCL or its settings differ from its peers' is not held to their all-reduce."""
    if finding.metric is Metric.ALL_REDUCE:
        for other in others:
            if other.probe is Probe.STACK and finding.nodes[0] in other.nodes:
                evidence = [*finding.evidence, f"That may be the set-up: {other.message}"]
                return finding.model_copy(update={"severity": Severity.WARNING, "evidence": evidence})
    return finding
