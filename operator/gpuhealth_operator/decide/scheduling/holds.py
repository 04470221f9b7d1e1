"""Decides which overdue busy nodes get the hold taint, so that they are not refilled before they are tested."""

from collections.abc import Mapping
from datetime import datetime

from gpuhealth_operator.api import names
from gpuhealth_operator.api.resources.node_health import CheckEntry, HeldFor, NodeHealthStatus
from gpuhealth_operator.decide.nodes import Node
from gpuhealth_operator.decide.scheduling.requests import CheckRequest, Records
from gpuhealth_operator.decide.scheduling.waiting import BUSY


def held_until(record: NodeHealthStatus, now: datetime) -> datetime | None:
    return max((entry.hold.until for entry in record.checks if entry.hold and entry.hold.until > now), default=None)


def has_suspect_taint(node: Node) -> bool:
    """A suspect's hold taint has the reason as its value. A routine hold's has none."""
    return any(taint["key"] == names.HOLD_TAINT and taint.get("value") for taint in node.taints)


def with_holds(
    request: CheckRequest, nodes: Mapping[str, Node], records: Records, now: datetime
) -> dict[str, NodeHealthStatus]:
    """The records in which this check's hold changes. A test ends a hold too, by replacing the entry."""
    policy = request.spec.hold if request.is_active else None
    if not policy and not any(entry.hold for record in records.values() for entry in record.checks):
        return {}
    entries = {name: entry for name in request.nodes & records.keys() if (entry := request.entry(records[name]))}
    tainted = {name for name in entries if nodes[name].has_taint(names.HOLD_TAINT)}
    holds = {name: entry.hold for name, entry in entries.items() if entry.hold and entry.hold.until > now}
    for name, hold in holds.items():
        stands = policy and _busy_since(entries[name]) and (name in tainted or not hold.applied)
        until = min(hold.until, now + policy.duration) if policy and stands else now  # the clock may have been ahead
        holds[name] = hold.model_copy(update={"until": until} | ({"applied": name in tainted} if stands else {}))
    if policy:
        after = request.spec.idle_timeout if policy.after is None else policy.after
        overdue = sorted(
            (since, name)
            for name, entry in entries.items()
            if (since := _busy_since(entry)) and now - since >= after and _may_be_held(request, entry, now)
            if not records[name].suspicion
        )
        routine = {name for name in tainted if not has_suspect_taint(nodes[name])}
        room = policy.max_nodes - len(routine | holds.keys())  # a place is free once its taint is seen to have gone
        for _, name in overdue[: max(room, 0)]:
            holds[name] = HeldFor(request=request.digest, until=now + policy.duration)
    return {name: _with_hold(records[name], request.name, hold) for name, hold in holds.items()}


def _busy_since(entry: CheckEntry) -> datetime | None:
    return entry.waiting.since if entry.waiting and entry.waiting.reason == BUSY.reason else None


def _may_be_held(request: CheckRequest, entry: CheckEntry, now: datetime) -> bool:
    """Once for each request, and never back to back: frequent ticks must not add up to an endless hold."""
    last, policy = entry.hold, request.spec.hold
    return last is None or bool(policy and last.request != request.digest and now - last.until >= policy.duration)


def _with_hold(record: NodeHealthStatus, check: str, hold: HeldFor) -> NodeHealthStatus:
    entries = [entry.model_copy(update={"hold": hold}) if entry.check == check else entry for entry in record.checks]
    return record.model_copy(update={"checks": entries})
