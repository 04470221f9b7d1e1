"""Says when a measurement is too slow: for single nodes, for the network, and for a node that awaits release."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import median

from gpuhealth.model.findings import Finding, Measurement
from gpuhealth.model.probes import Metric, Probe

NOISE_WIDTHS = 3
FEW = 3
SOLID_MEASUREMENTS = 5  # fewer among healthy peers cannot show how noisy a run is


@dataclass(frozen=True)
class Thresholds:
    """An absolute minimum replaces both the comparison with peers and the floor for known hardware."""

    peer_fraction: float = 0.85
    network_bandwidth: float | None = None  # all-reduce bus bandwidth of each rail, bytes per second
    node_bandwidth: float | None = None  # all-reduce bus bandwidth within a node, bytes per second
    compute: float | None = None  # FLOP/s of each GPU
    fabric_bandwidth: float | None = None  # all-reduce bus bandwidth of all nodes together, bytes per second

    def fraction_for(self, metric: Metric) -> float:
        """The share of its peers' speed that a part must reach."""
        return self.peer_fraction * metric.tolerance

    def minimum_for(self, metric: Metric) -> float | None:
        return getattr(self, metric.minimum) if metric.minimum else None

    def slow_under(self, metric: Metric, expected: float) -> float:
        return self.fraction_for(metric) * expected


@dataclass(frozen=True)
class Baseline:
    expected: float
    slow_under: float
    proven_under: float = 0  # lower, for as long as there are few measurements

    @classmethod
    def required(cls, minimum: float) -> "Baseline":
        return cls(expected=minimum, slow_under=minimum, proven_under=minimum)


def peer_baseline(
    expected: float, fraction: float, healthy: Sequence[float], suspects: Iterable[Sequence[float]], *, solid: bool
) -> Baseline:
    """Slow is under `fraction` of what is expected, and also well outside the scatter of the measurements.

    The scatter is that of the healthy about their median and of each suspect about its own. It is taken from
    ratios, since load scales speed.
    """
    deviations: list[float] = []
    for series in (healthy, *suspects):
        if len(series) > 1:
            centre = median(series)
            deviations += [abs(math.log(value / centre)) for value in series]
    deviations = sorted(deviations or [0])
    typical, margin = median(healthy or [expected]), NOISE_WIDTHS * _scatter(deviations)
    clear = typical * math.exp(-margin)
    surely_clear = typical * math.exp(-margin * (1 + FEW / len(deviations)))  # a narrow scatter among few may be luck
    return Baseline(expected, min(fraction * expected, clear), surely_clear if solid else 0)


def _scatter(deviations: Sequence[float]) -> float:
    """A standard deviation, read off quantiles so that a bad link does not pass for noise.

    Among three nodes one link is a third of the tests, and only the median escapes it. That is the less steady
    estimate, so it counts threefold.
    """
    return min(deviations[len(deviations) * 3 // 4] / 1.15, 3 * deviations[len(deviations) // 2] / 0.675)


def slow_measurement(finding: Finding, measurements: Iterable[Measurement], limits: Thresholds) -> Measurement | None:
    """The measurement behind a finding of slowness, with its peers' speed, to store for `is_still_slow`.

    None where a later run needs no reminder: under an absolute minimum, and for the network, whose peers' speed
    is in `Carried`.
    """
    metric, measured = finding.metric, finding.measured
    if metric is None or measured is None or finding.probe is Probe.NETWORK or limits.minimum_for(metric):
        return None
    alike = (each for each in measurements if each.metric is metric)
    nearest = min(alike, key=lambda each: abs(each.value - measured), default=None)
    return nearest and replace(nearest, expected=finding.expected)


def is_still_slow(earlier: Measurement, measurements: Iterable[Measurement], limits: Thresholds) -> bool:
    """Compares with the peers of the earlier run, since a node that is retested alone has none."""
    if limits.minimum_for(earlier.metric):
        return False
    least = limits.slow_under(earlier.metric, earlier.expected or 0)
    same_part = (earlier.metric, earlier.gpu, earlier.peer_gpu)
    return any((now.metric, now.gpu, now.peer_gpu) == same_part and now.value < least for now in measurements)


def is_tolerable(finding: Finding, limits: Thresholds) -> bool:
    """Whether it reports a speed that is lower than expected, but within the threshold."""
    return bool(finding.measured and finding.expected and finding.measured >= finding.expected * limits.peer_fraction)
