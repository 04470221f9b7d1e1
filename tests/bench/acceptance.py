"""Measures the burn-in's power against the GPU's limit, and the fabric probe's sweep against nccl-tests.

    python -m tests.bench.acceptance [FOLDER]

The folder holds all_reduce_perf, all_gather_perf and alltoall_perf, built with MPI. Two nodes are emulated on the
first GPU. With --backend gloo it only shows that the benchmark runs.
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import time
import traceback
from collections import defaultdict
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from gpuhealth.campaign import Member, Plan, run_campaign
from gpuhealth.model.burn_in import Reading
from gpuhealth.model.findings import Backend
from gpuhealth.model.probes import Probe
from gpuhealth.model.sweep import Operation, bus_bandwidth
from gpuhealth.rpc.client import HttpFleet
from gpuhealth.rpc.protocol import CollectiveRequest
from gpuhealth_agent.hardware.sysfs import has_nvidia_hardware
from gpuhealth_agent.runtime.launcher import Launcher
from gpuhealth_agent.service.local import local_agents
from tests.bench.gpu import SAME_SETTINGS, ResultsTable, median_and_range

NODES = ["node1", "node2"]
PARTS = ("power", "allReduce", "allGather", "allToAll", "together")
# Each operation's program, and the column of its time. Our all-reduce is in place, and the others are not.
PROGRAMS = {
    Operation.ALL_REDUCE: ("all_reduce_perf", 9),
    Operation.ALL_GATHER: ("all_gather_perf", 5),
    Operation.ALL_TO_ALL: ("alltoall_perf", 5),
}
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}  # as in a container
LARGE = 32 << 20
WARM_UP_S = 2  # NVML's power is the mean of the last second


@asynccontextmanager
async def fleet_of(launcher, nodes, backend):
    async with local_agents(launcher, nodes, backend) as agents, HttpFleet(agents) as fleet:
        yield fleet


def power_limit():
    query = ["nvidia-smi", "--id=0", "--query-gpu=enforced.power.limit", "--format=csv,noheader,nounits"]
    return float(subprocess.check_output(query))


async def burn_in(table, launcher, nodes, seconds, backend):
    """A whole campaign, so that the pauses between its segments count."""
    plan = Plan(backend, frozenset({Probe.BURN_IN}), burn_in_s=seconds, deadline_s=20, loopback_only=True)
    async with fleet_of(launcher, nodes, backend) as fleet:
        result = await run_campaign(fleet, map(Member, nodes), plan)
    what = f"burn-in, {len(nodes)} node(s), {seconds:g} s"
    verdicts = ", ".join(f"{node.verdict} {node.message}".strip() for node in result.nodes)
    passed = all(Probe.BURN_IN in node.passed for node in result.nodes)
    table.row(f"{what}: verdict", verdicts, "", "", target="a pass", met=passed)
    log(*(finding.model_dump_json(exclude_defaults=True) for finding in result.findings))
    track = result.nodes[0].burn_in.tracks[0]
    log(track.model_dump_json())
    for reading in (Reading.COMPUTE, Reading.MEMORY, Reading.NETWORK, Reading.CLOCK, Reading.TEMPERATURE):
        if points := track.points(reading):
            figure = f"{track.overall(reading):.4g} {reading.unit}, in {len(points)} of {len(track.seconds)} points"
            table.row(f"{what}: {reading}", figure, "", "")
    if backend is Backend.NCCL:
        power(table, what, track.points(Reading.POWER), power_limit(), is_judged=len(nodes) == 1)


def power(table, what, points, limit, is_judged):
    warm = [point for end, point in enumerate(points) if sum(s for s, _ in points[:end]) >= WARM_UP_S]
    watts = statistics.fmean([watts for _, watts in warm], [s for s, _ in warm])
    figure = f"{watts:.0f} W (least {min(watts for _, watts in warm):.0f})"
    target = {"target": "0.95", "met": watts >= 0.95 * limit} if is_judged else {}
    table.row(f"{what}: power", figure, f"{limit:.0f} W", f"{watts / limit:.3f}", **target)


def nccl_tests(binary, column, sizes, calls):
    """The seconds of a call, by size."""
    program = ["sh", "-c", 'NCCL_HOSTID=rank$OMPI_COMM_WORLD_RANK exec "$@"', "sh", binary]
    flags = ["-b", min(sizes), "-e", max(sizes), "-f", 2, "-n", calls, "-w", 1, "-c", 0]
    command = ["mpirun", "-np", len(NODES), "--bind-to", "none", *program, *flags]
    libraries = [*map(str, Path(sysconfig.get_path("purelib")).glob("nvidia/nccl/lib")), os.getenv("LD_LIBRARY_PATH")]
    env = os.environ | SAME_SETTINGS | AS_ROOT | {"LD_LIBRARY_PATH": ":".join(filter(None, libraries))}  # torch's NCCL
    done = subprocess.run(list(map(str, command)), env=env, stdout=subprocess.PIPE, text=True, timeout=20 + 2 * calls)
    log(done.stdout)
    done.check_returncode()
    rows = [line.split() for line in done.stdout.splitlines()]
    return {int(row[0]): float(row[column]) / 1e6 for row in rows if len(row) > 12 and row[0].isdigit()}


async def our_sweep(fleet, operations, backend):
    """The seconds of a call, by operation and size. All operations run in one communicator, as in the probe."""
    gpus = {node: [0] for node in NODES}
    request = CollectiveRequest(backend=backend, deadline_s=40, gpus=gpus, operations=operations, sweep=True)
    reports = await fleet.collective(request)
    assert all(report.ok for report in reports.values()), reports
    ours = defaultdict(dict)
    for rows in zip(*(report.ranks[0].sweep for report in reports.values()), strict=True):
        ours[rows[0].operation][rows[0].size_bytes] = statistics.mean(row.seconds for row in rows)
    log(json.dumps(ours))
    return ours


async def sweep(table, launcher, operations, options):
    """The tools take turns. Over sockets, either differs from itself by a tenth now and then."""
    ours, theirs = defaultdict(list), defaultdict(list)
    async with fleet_of(launcher, NODES, options.backend) as fleet:
        for _ in range(options.turns):
            for operation, seconds in (await our_sweep(fleet, operations, options.backend)).items():
                large = {size: each for size, each in seconds.items() if size >= min(LARGE, max(seconds))}
                add_speeds(ours, operation, large)
                if options.folder:
                    name, column = PROGRAMS[operation]
                    binary = options.folder.resolve() / name
                    add_speeds(theirs, operation, nccl_tests(binary, column, large, options.calls))
    for operation, size in sorted(ours):
        compare(table, f"{operation}, {size >> 20} MiB", ours[operation, size], theirs[operation, size])


def add_speeds(speeds, operation, seconds_by_size):
    for size, seconds in seconds_by_size.items():
        speeds[operation, size].append(bus_bandwidth(operation, size, seconds, len(NODES)) / 1e9)


def compare(table, what, ours, theirs):
    cells = f"{what}, {len(ours)} turn(s)", median_and_range(ours, "GB/s")
    if theirs:
        ratio = statistics.median(ours) / statistics.median(theirs)
        table.row(
            *cells, median_and_range(theirs, "GB/s"), f"{ratio:.3f}", target="within 5%", met=abs(ratio - 1) <= 0.05
        )
    else:
        table.row(*cells, "not run", "")


def log(*texts):
    for text in texts:
        print(text, file=sys.stderr, flush=True)


@contextmanager
def part(table, name):
    """GPU time is scarce, so the other parts go on after one has failed."""
    began = time.monotonic()
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        table.row(name, f"failed with {type(error).__name__}", "", "", target="a figure", met=False)
    log(f"{name} took {time.monotonic() - began:.1f} s")


async def measure(options):
    table = ResultsTable("What", "gpuhealth", "Power limit, or nccl-tests", "Ratio")
    async with Launcher() as launcher:
        if "power" in options.only:
            with part(table, "power"):
                await burn_in(table, launcher, NODES[:1], options.seconds, options.backend)
        if operations := [operation for operation in PROGRAMS if operation in options.only]:
            with part(table, "sweep"):
                await sweep(table, launcher, operations, options)
        if "together" in options.only:
            with part(table, "together"):
                await burn_in(table, launcher, NODES, max(options.seconds / 3, 2 * WARM_UP_S), options.backend)
    return table.missed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=os.environ.get("NCCL_TESTS"))
    parser.add_argument("--seconds", type=float, default=60, help="of the burn-in; with two nodes, a third of it")
    parser.add_argument("--calls", type=int, default=20, help="that nccl-tests times at each size")
    parser.add_argument("--turns", type=int, default=5, help="of the sweep and of nccl-tests")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--backend", type=Backend, default=Backend.NCCL)
    options = parser.parse_args()
    if options.backend is Backend.NCCL and not has_nvidia_hardware():
        print("skipped: NCCL needs a GPU")
        return 0
    os.environ |= {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": "0"}
    return int(asyncio.run(measure(options)))


if __name__ == "__main__":
    sys.exit(main())
