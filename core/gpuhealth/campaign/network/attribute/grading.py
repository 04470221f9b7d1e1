"""Grades each pair test as failed, slow or fast on each rail, so that the other rules need not handle bandwidths."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from gpuhealth.campaign.network.attribute.baselines import Baselines
from gpuhealth.campaign.network.history import PairHistory, PairResult
from gpuhealth.model.results import FailureRecord, SlownessRecord


class Grade(IntEnum):
    ABSENT = 0  # one of the two has no such rail, or the result does not bear on the question
    FAILED = 1
    SLOW = 2
    WORKS = 3  # nothing to compare its speed with
    FAST = 4


class GradedResult(NamedTuple):
    """A result, as one of its two nodes saw it on one rail."""

    partner: str
    grade: Grade
    result: PairResult

    @property
    def bad(self) -> bool:
        return self.grade <= Grade.SLOW


class Rail:
    """Every node's record on one rail. Records are read on demand: in a large fleet few are of interest."""

    def __init__(self, history: PairHistory, grades: Sequence[Grade], positions: Sequence[int] = ()) -> None:
        self.history, self.grades = history, grades
        self.positions = positions  # more than one where rails were graded alike
        self.good: set[str] = set()  # did well with somebody
        self.troubled: set[str] = set()  # did badly with somebody
        slow = Grade.SLOW
        for result, grade in zip(history.results, grades, strict=True):
            if grade:
                nodes = self.good if grade > slow else self.troubled
                nodes.add(result.test.a)
                nodes.add(result.test.b)
        self._entries: dict[str, list[GradedResult]] = {}
        self._within_rack: dict[str, list[GradedResult]] = {}
        self.outages: Mapping[str, Sequence[GradedResult]] = {}  # that have ended, and are left out of the grades
        self.whole = self  # with nothing left out

    def without(self, outages: Mapping[str, Sequence[GradedResult]]) -> "Rail":
        gone = {id(entry.result) for outage in outages.values() for entry in outage[1:]}
        results = zip(self.history.results, self.grades, strict=True)
        rail = Rail(
            self.history, [Grade.ABSENT if id(each) in gone else grade for each, grade in results], self.positions
        )
        rail.outages, rail.whole = outages, self
        changed = outages.keys() | {entry.partner for outage in outages.values() for entry in outage}
        rail._entries = {node: entries for node, entries in self._entries.items() if node not in changed}
        return rail

    @cached_property
    def good_across_racks(self) -> dict[str, None]:
        """Those that did well with another rack, as an ordered set."""
        graded = zip(self.history.results, self.grades, strict=True)
        crossed = (result.test for result, grade in graded if result.across_racks and grade > Grade.SLOW)
        return {node: None for test in crossed for node in (test.a, test.b)}

    def entries(self, node: str) -> list[GradedResult]:
        if node not in self._entries:
            results, grades = self.history.results, self.grades
            self._entries[node] = [
                GradedResult(results[i].partner_of(node), grades[i], results[i])
                for i in self.history.results_of[node]
                if grades[i]
            ]
        return self._entries[node]

    def within_rack(self, node: str) -> list[GradedResult]:
        if node not in self._within_rack:
            self._within_rack[node] = [entry for entry in self.entries(node) if not entry.result.across_racks]
        return self._within_rack[node]

    def across_racks(self, node: str) -> list[GradedResult]:
        return [entry for entry in self.entries(node) if entry.result.across_racks]

    def best_share(self, entries: Sequence[GradedResult], speeds: Sequence[float]) -> float:
        """The best of these results, as a share of that rail's speed."""
        return max((e.result.bandwidths[at] or 0) / speeds[at] for e in entries for at in self.positions)

    def among(self, rails: Sequence[int]) -> list[int]:
        """Those of an earlier run's rails that this stands for."""
        return [position for position in self.positions if position in rails]

    def earlier_failures(self, node: str) -> FailureRecord:
        record = self.history.endpoints[node].carried.failures
        if record and (rails := self.among(record.rails)):
            return record.model_copy(update={"rails": rails})
        return FailureRecord(rails=list(self.positions))

    def earlier_slowness(self, node: str) -> SlownessRecord | None:
        """Each rail has its own switches, and its own load."""
        record = self.history.endpoints[node].carried.slowness
        if record and (rails := self.among(record.rails)):
            return record.model_copy(update={"rails": rails})
        return None

    def is_slow(self, node: str) -> bool:
        """Judged by its best: nothing makes a slow node look fast, and much makes a fast one look slow."""
        grades = {entry.grade for entry in self.entries(node)}
        return Grade.SLOW in grades and Grade.FAST not in grades

    def worked_without(self, node: str, other: str) -> bool:
        return any(entry.grade > Grade.FAILED and entry.partner != other for entry in self.entries(node))

    def worked_with(self, node: str, other: str) -> bool:
        return any(entry.grade > Grade.FAILED and entry.partner == other for entry in self.entries(node))


def rails_by_failure(history: PairHistory) -> list[Rail]:
    """Failures between two kinds of node that never worked together are left out: no fabric may join them."""
    endpoints, results = history.endpoints, history.results
    speeds = [result.bandwidths for result in results]
    if len({endpoint.kind for endpoint in endpoints.values()}) > 1:
        kinds = [frozenset((endpoints[each.test.a].kind, endpoints[each.test.b].kind)) for each in results]
        joined = {pair for pair, own in zip(kinds, speeds, strict=True) if len(pair) == 1 or any(own)}
        speeds = [own if pair in joined else () for pair, own in zip(kinds, speeds, strict=True)]
    absent, failed, works = Grade.ABSENT, Grade.FAILED, Grade.WORKS
    columns = (
        [absent if at >= len(own) else failed if own[at] is None else works for own in speeds]
        for at in range(_width(history))
    )
    return _rails(history, enumerate(columns))


def rails_by_speed(history: PairHistory, baselines: Baselines) -> list[Rail]:
    """Only those on which some test was slow."""
    absent, slow, works, fast = Grade.ABSENT, Grade.SLOW, Grade.WORKS, Grade.FAST

    def column(at: int) -> list[Grade]:
        cuts: dict[str | None, float] = {name: rails[at].slow_under for name, rails in baselines.items()}
        return [
            absent
            if at >= len(result.bandwidths) or (value := result.bandwidths[at]) is None
            else works
            if (cut := cuts.get(result.hardware_class)) is None
            else slow
            if value < cut
            else fast
            for result in history.results
        ]

    return _rails(history, ((at, grades) for at in range(_width(history)) if slow in (grades := column(at))))


def _width(history: PairHistory) -> int:
    return max((endpoint.rails for endpoint in history.endpoints.values()), default=0)


def _rails(history: PairHistory, columns: Iterable[tuple[int, Sequence[Grade]]]) -> list[Rail]:
    """Rails that were graded alike are judged once."""
    alike = defaultdict(list)
    for position, grades in columns:
        alike[tuple(grades)].append(position)
    return [Rail(history, grades, positions) for grades, positions in alike.items()]
