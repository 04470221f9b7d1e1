"""What `gpuhealth watch` costs a node, children included, and what a job loses beside it.

    python -m tests.bench.watcher [cost] [storm] [xid] [loss] [release] [--seconds S] [--pairs N]

With a GPU it uses the real NVML, beside two ranks that hold the first GPU. Without one it runs `cost` and `storm`, on
a fake NVML and sysfs for eight busy H100s, which cost less than the real ones. `xid` needs cupy.
`release` ends the job.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from gpuhealth_agent.hardware.sysfs import has_nvidia_hardware
from tests.bench.watched_job import Job, loss_with_interval
from tests.probes import fake_nvml
from tests.watch.running import FELL_OFF, PAGE_FAULT, Host, bus, process_status

MOST_MIB, MOST_PERCENT = 100, 0.5
STORM_LINES = 1_000_000
ON_A_GPU = ["cost", "xid", "loss", "release"]
LONGEST_PERIOD_S = 75
ILLEGAL_ACCESS = """
import cupy
cupy.RawKernel('extern "C" __global__ void bad(long long at) { *(int*)at = 1; }', "bad")((1,), (1,), (cupy.int64(16),))
cupy.cuda.Device().synchronize()
"""
missed = []


def row(what, figure, target="", met=True):
    print(f"| {what} | {figure} | {target} | {target and ('yes' if met else 'NO')} |", flush=True)
    missed.extend([what] * (not met))


def cpu_seconds(pids):
    """Those of children that have ended are in their parent's."""
    return sum(int(ticks) for pid in pids for ticks in process_status(pid)[11:15]) / os.sysconf("SC_CLK_TCK")


def mebibytes(pid, field):
    try:
        return sum(map(int, re.findall(rf"(?m)^{field}: +(\d+)", Path(f"/proc/{pid}/smaps").read_text()))) / 1024
    except OSError:
        return 0


def memory(parent, children):
    """All that the watcher has resident, and what its children have besides: a fork shares the rest."""
    own = sum(mebibytes(pid, "Private_Clean") + mebibytes(pid, "Private_Dirty") for pid in children)
    return mebibytes(parent, "Rss") + own, sum(mebibytes(pid, "Rss") for pid in (parent, *children))


def cost(watcher, seconds):
    """Over whole polling periods: from one child that stays to listen, to a later one."""
    parent, began = watcher.process.pid, time.monotonic()
    before, peak, listeners = cpu_seconds([parent, *watcher.children()]), (0, 0), []
    children = []
    while (elapsed := time.monotonic() - began) < seconds + LONGEST_PERIOD_S:
        earlier, children = children, watcher.children()
        peak = tuple(map(max, peak, memory(parent, children)))
        new = [pid for pid in children if pid in earlier and pid not in listeners]
        listeners += new
        if new and elapsed > seconds:
            break
        time.sleep(0.3)
    percent = (cpu_seconds([parent, *watcher.children()]) - before) / elapsed * 100
    over = f"{percent:.2f}% of a core over {elapsed:.0f} s and {len(listeners) - 1} polls"
    row("CPU, listening to a busy node", over, f"{MOST_PERCENT}%", percent <= MOST_PERCENT and len(listeners) > 1)
    row("memory, shared pages counted once", f"{peak[0]:.0f} MiB", f"{MOST_MIB} MiB", peak[0] <= MOST_MIB)
    row("memory, as the sum of RSS", f"{peak[1]:.0f} MiB")


def storm(host):
    watcher = host.start()
    parent = watcher.process.pid
    before, cpu = mebibytes(parent, "Rss"), cpu_seconds([parent])
    with host.log.open("a") as log:
        for number in range(STORM_LINES):
            log.write(host.record(PAGE_FAULT.format(bus(number % 8)).replace("877125", str(number))))
    host.say(FELL_OFF.format("0000:ee:00"))
    watcher.shows("GpuFellOffBus")
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{parent}/status").read_text())[1]) / 1024
    row("a million Xid lines: memory", f"{before:.0f} MiB, then {peak:.0f}", f"{MOST_MIB} MiB", peak <= MOST_MIB)
    row("a million Xid lines: CPU", f"{cpu_seconds([parent]) - cpu:.1f} s")
    watcher.stop()


def judge_xid(watcher, program):
    said = program.communicate(timeout=30)[1].strip().splitlines()[-1:]
    time.sleep(1)
    watcher.stop()
    heard = re.findall(r"raised Xid (\d+), which is a program's", watcher.notes())
    found = [each["message"] for each in watcher.printed()]
    row("another process's illegal access", f"heard Xid {heard}; findings {found}", "heard; none", heard and not found)
    print(f"The program said: {said}\n{watcher.notes()}", file=sys.stderr)


def open_gpu_files(pid):
    files = {str(link.resolve()) for link in Path(f"/proc/{pid}/fd").iterdir()}
    return {file for file in files if re.fullmatch(r"/dev/nvidia\d+", file)}


def let_go(watcher, job):
    """An open device file is what would block a reset."""

    def held():
        with suppress(OSError):  # a child may end at any moment
            return [file for pid in (watcher.process.pid, *watcher.children()) for file in open_gpu_files(pid)]

    time.sleep(0.2)
    before = held()
    job.close()
    began = time.monotonic()
    while held() and time.monotonic() - began < 3:
        time.sleep(0.05)
    figure = f"{before} with the job, and {held()} {time.monotonic() - began:.1f} s after it"
    row("GPUs that the watcher has open", figure, "none after it", before and not held())


def loss(host, job, pairs):
    """The watcher is frozen in every other turn. It polls as often as it can be made to, some 20 times its default."""
    watcher = host.start("--no-kernel-log", "--interval", "0.1")

    def let_run(may):
        os.kill(watcher.process.pid, signal.SIGCONT if may else signal.SIGSTOP)
        for pid in watcher.children():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT if may else signal.SIGSTOP)

    try:
        for work in ("matmul", "all-reduce"):
            mean, half = loss_with_interval(job, work, pairs, let_run)
            figure = f"{mean:+.2f}% (95%: {mean - half:+.2f} to {mean + half:+.2f}; {pairs} pairs of turns)"
            row(f"loss to the {work}", figure, "none measurable", mean - half <= 0)
    finally:
        let_run(True)
    watcher.stop()


def fake_node(host):
    host.answer(busy=list(range(8)))
    for index in range(8):
        folder = host.tree.pci_device(fake_nvml.address(index), above=[f"0000:00:0{index + 1}.1"])
        host.tree.write(f"{folder}/aer_dev_fatal", "TOTAL_ERR_FATAL 0")
        host.tree.rdma_port(f"mlx5_{index}")


def main():
    has_gpu = has_nvidia_hardware()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=ON_A_GPU if has_gpu else ["cost", "storm"])
    parser.add_argument("--seconds", type=float, default=60, help="of `cost`, and then until the next poll")
    parser.add_argument("--pairs", type=int, default=30, help="of turns, for `loss`")
    given = parser.parse_args()
    print("| What | Measured | Target | Met |\n| --- | --- | --- | --- |")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        host = stack.enter_context(closing(Host(folder, fake=not has_gpu)))
        if not has_gpu:
            fake_node(host)
        job = stack.enter_context(closing(Job(folder, has_gpu))) if has_gpu or "loss" in given.parts else None
        watcher = host.start("--no-kernel-log", "--state-dir", folder / "state")
        command = [sys.executable, "-c", ILLEGAL_ACCESS]
        program = subprocess.Popen(command, stderr=subprocess.PIPE, text=True) if "xid" in given.parts else None
        if "cost" in given.parts:
            cost(watcher, given.seconds)
        if program:
            judge_xid(watcher, program)
        watcher.stop()
        if "storm" in given.parts:
            storm(host)
        if "loss" in given.parts:
            loss(host, job, given.pairs)
        if "release" in given.parts:
            let_go(host.start("--no-kernel-log"), job)
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
