"""Warns where a node is slower than its hardware is known to be. Peers cannot show that a whole fleet is slow."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median

from gpuhealth.campaign.node_state import NodeState, NodeStates, StageResult
from gpuhealth.campaign.plan import Plan
from gpuhealth.model.codes import Code, Scope, Severity
from gpuhealth.model.findings import Backend, Finding
from gpuhealth.model.hardware import Inventory
from gpuhealth.model.probes import Metric, Probe
from gpuhealth.rpc.protocol import SOCKET_TRANSPORT
from gpuhealth.wording import listed

# By GPU model: 70% of what healthy machines reach. All-reduce figures are for eight GPUs on NVLink, without NVLS.
_KNOWN_GPUS = {
    r"A100-SXM": {Metric.ALL_REDUCE: 160e9},
    r"H100 80GB HBM3|H200$": {Metric.COMPUTE: 560e12, Metric.ALL_REDUCE: 260e9},
    r"\bB200": {Metric.ALL_REDUCE: 450e9},
}


def check_floors(states: NodeStates, earlier: Sequence[Finding], plan: Plan) -> StageResult:
    """Skips nodes that `earlier` findings convict. The floor becomes what is expected, where nothing else is."""
    if plan.backend is not Backend.NCCL:
        return StageResult(states)
    convicted = {finding.nodes[0] for finding in earlier if finding.convicts}
    after, findings = dict(states), []
    for metric in Metric:
        if metric.slow is None or plan.thresholds.minimum_for(metric):
            continue
        under: dict[tuple[Probe, float], dict[str, float]] = defaultdict(dict)
        for node, state in states.items():
            if node in convicted or (least := _floor(metric, state)) is None:
                continue
            for probe, own in after[node].measurements.items():
                values = [m.value for m in own if m.metric is metric]
                if values and median(values) < least:
                    under[probe, least][node] = median(values)
                if any(m.metric is metric and not m.expected for m in own):
                    filled = (replace(m, expected=m.expected or least) if m.metric is metric else m for m in own)
                    after[node] = after[node].with_measurements(probe, filled)
        findings += [_finding(metric.slow, metric, probe, least, nodes) for (probe, least), nodes in under.items()]
    return StageResult(after, findings)


def _floor(metric: Metric, state: NodeState) -> float | None:
    """What this hardware should reach at the very least, where that is known."""
    inventory, gpus = state.inventory, len(state.gpus)
    if metric is Metric.NETWORK_ALL_REDUCE:
        rate = None if state.transport == SOCKET_TRANSPORT else rail_rate(inventory, gpus)
        return rate and rate / 2
    if not inventory.gpus or (metric is Metric.ALL_REDUCE and gpus != 8):
        return None
    model = inventory.gpus[0].model or ""
    return next((floors.get(metric) for pattern, floors in _KNOWN_GPUS.items() if re.search(pattern, model)), None)


def rail_rate(inventory: Inventory, gpus: int) -> float | None:
    """One GPU's share of the granted ports, in bytes per second."""
    # The virtual functions of one NIC share its rate.
    by_port = {
        (port.physical_function or port.pci or port.device, port.port): port for port in inventory.usable_ports()
    }
    rates = [port.rate_gbps for port in by_port.values() if port.rate_gbps]
    fastest = [rate for rate in rates if rate == max(rates)]  # slower ports serve storage
    if not fastest or not gpus:
        return None
    # A pod with a few of the node's GPUs may be granted every NIC, and each GPU still uses only its own.
    gbps = max(sum(fastest[:gpus]) / gpus, sum(fastest) / max(gpus, inventory.gpus_on_bus or 0))
    slots = [
        gpu.max_pcie_width * 2**gpu.max_pcie_generation  # a lane carries 8 Gb/s at generation 3, and each next doubles
        for gpu in inventory.gpus
        if gpu.max_pcie_width and gpu.max_pcie_generation and not gpu.coherent_memory
    ]
    return float(min([gbps, *slots])) * 1e9 / 8


def _finding(code: Code, metric: Metric, probe: Probe, least: float, nodes: Mapping[str, float]) -> Finding:
    typical, activity = median(nodes.values()), metric.activity[0].upper() + metric.activity[1:]
    return Finding(
        code=code if len(nodes) == 1 else Code.SLOW_FLEET,
        severity=Severity.WARNING,
        scope=Scope.NODE if len(nodes) == 1 else Scope.CLUSTER,
        nodes=list(nodes),
        probe=probe,
        metric=metric,
        measured=typical,
        expected=least,
        message=f"{activity} reaches {metric.in_words(typical)} on {listed(nodes)}; "
        f"this hardware should reach at least {metric.in_words(least)}.",
    )
