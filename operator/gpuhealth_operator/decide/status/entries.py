"""Updates a node's entry for one check with a result and a verdict, and sets the node's overall verdict."""

from collections.abc import Sequence

from gpuhealth.model.results import Carried, Verdict
from gpuhealth_operator.api.resources.node_health import CheckEntry, Conviction, NodeHealthStatus, PastTest, Waiting
from gpuhealth_operator.api.resources.quarantine import Source
from gpuhealth_operator.decide.scheduling.node_run import NodeRun
from gpuhealth_operator.decide.scheduling.requests import CheckRequest
from gpuhealth_operator.decide.status.limits import bounded

HISTORY = 5
_RANKS = {verdict: rank for rank, verdict in enumerate(Verdict)}


def new_entry(request: CheckRequest) -> CheckEntry:
    return CheckEntry(check=request.name, check_uid=request.check.metadata.uid)


def with_result(entry: CheckEntry, node_run: NodeRun) -> CheckEntry:
    result = bounded(node_run.result)
    if not result.meetings and result.carried == Carried() and entry.result:
        result = result.model_copy(update={"carried": entry.result.carried})  # its network was not tested
    conclusive = result.verdict not in (Verdict.INCONCLUSIVE, Verdict.SKIPPED)
    earlier_attempts = entry.inconclusive_in_a_row if entry.request == node_run.request.digest else 0
    tested = CheckEntry(
        check=entry.check,
        check_uid=entry.check_uid,
        request=node_run.request.digest,
        inputs=node_run.request.inputs,
        run=node_run.run,
        cause=node_run.cause,
        backend=node_run.request.spec.backend,
        last_test_time=node_run.time,
        last_conclusive_time=node_run.time if conclusive else entry.last_conclusive_time,
        identity=node_run.identity,
        conditions_seen=node_run.conditions_seen,
        inconclusive_in_a_row=0 if conclusive else earlier_attempts + 1,
        result=result,
        burn_in=None if conclusive or (result.burn_in and result.burn_in.is_finished) else entry.burn_in,
        history=[*entry.history, PastTest(time=node_run.time, verdict=result.verdict, reason=result.reason)][-HISTORY:],
    )
    return entry.model_copy(update=dict(tested))  # which keeps the fields that this release does not know


def with_verdict(entry: CheckEntry, waiting: Waiting | None, request: CheckRequest) -> CheckEntry:
    """Sets what people read first. Not looking at a node hides neither a known fault nor a current answer."""
    result, verdict, reason, message = entry.result, None, "", ""
    stands = result and (result.verdict is Verdict.UNHEALTHY or entry.request == request.digest)
    if waiting and waiting.skipped and not stands:
        verdict, reason, message = Verdict.SKIPPED, waiting.reason, waiting.message
    elif result:
        verdict, reason, message = result.verdict, result.reason, result.message
    elif waiting:
        reason, message = waiting.reason, waiting.message
    return entry.model_copy(update={"waiting": waiting, "verdict": verdict, "reason": reason, "message": message})


def with_standing_conviction(entry: CheckEntry, convictions: Sequence[Conviction]) -> CheckEntry:
    """A test that neither convicts nor counts as a pass does not make a quarantined node look better.

    `convictions` are those that this entry's check answers for.
    """
    own = (each for each in convictions if entry.backend in (None, each.backend) or each.source is Source.WATCHER)
    standing = [each for each in own if not each.passes]
    if not standing or entry.verdict is Verdict.UNHEALTHY:
        return entry
    return entry.model_copy(
        update={"verdict": Verdict.UNHEALTHY, "reason": standing[0].code.value, "message": standing[0].message}
    )


def with_overall_verdict(record: NodeHealthStatus) -> NodeHealthStatus:
    worst = max(record.checks, key=lambda entry: verdict_rank(entry.verdict), default=None)
    verdict, reason, message = (worst.verdict, worst.reason, worst.message) if worst else (None, "", "")
    unmended = any(not each.passes for each in record.convictions) and verdict is not Verdict.UNHEALTHY
    if record.quarantine and (unmended or verdict in (None, Verdict.SKIPPED)):
        conviction = record.quarantine.convictions[0]
        verdict, reason, message = Verdict.UNHEALTHY, conviction.code.value, conviction.message
    times = [entry.last_conclusive_time for entry in record.checks] + [record.last_conclusive_time]
    latest = max(filter(None, times), default=None)
    return record.model_copy(
        update={"verdict": verdict, "reason": reason, "message": message, "last_conclusive_time": latest}
    )


def verdict_rank(verdict: Verdict | None) -> int:
    return _RANKS[verdict] if verdict else -1
