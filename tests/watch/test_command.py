"""The real command, with its real children and its real socket."""

import json
import socket
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

from gpuhealth.model.watch import WatchSource
from tests.probes import fake_nvml
from tests.watch.running import FELL_OFF, PAGE_FAULT, Host, bus, until

COMMAND = [sys.executable, "-m", "gpuhealth_agent", "watch"]
GSP_TIMEOUT = f"NVRM: Xid (PCI:{bus(2)}): 119, pid=1, name=python, Timeout after 6s of waiting for RPC response"


@pytest.fixture
def host(tmp_path):
    with closing(Host(tmp_path)) as host:
        yield host


def test_a_fault_is_printed_once_across_restarts_and_never_after_a_boot(host):
    state = ("--state-dir", host.folder / "state", "--node", "n1", "--instance", "pod-1")
    watcher = host.start(*state)
    assert (watcher.first.node, watcher.first.instance, watcher.first.findings) == ("n1", "pod-1", [])
    assert [gpu.uuid for gpu in watcher.first.gpus] == [fake_nvml.uuid(index) for index in range(8)]
    host.say(FELL_OFF.format(bus(0)), priority=12)  # what a program's write to the device gets
    host.say(PAGE_FAULT.format(bus(1)))
    host.say(GSP_TIMEOUT)
    report = watcher.shows("GpuNeedsReset")
    assert [(each.number, each.part.gpu) for each in report.application_xids] == [(31, 1)]
    assert watcher.stop() == 0
    [line] = watcher.printed()
    assert (line["severity"], line["xid"], line["part"]["uuid"]) == ("error", 119, fake_nvml.uuid(2))

    host.say(FELL_OFF.format(bus(3)))  # while nobody watches
    again = host.start(*state)
    assert line["key"] in {each.key for each in again.shows("GpuNeedsReset", "GpuFellOffBus").findings}
    assert [each["code"] for each in again.printed()] == ["GpuFellOffBus"]
    again.stop()
    assert line["key"] in {each.key for each in host.start().first.findings}, "the key needs no state"

    host.tree.write("proc/sys/kernel/random/boot_id", "second")
    assert host.start(*state).first.findings == []


def test_without_the_log_it_listens_to_a_job_and_lets_go_when_the_job_ends(host):
    host.answer(busy=list(range(8)))
    watcher = host.start("--no-kernel-log", "--interval", "600")
    assert WatchSource.KERNEL_LOG in {each.source for each in watcher.first.unseen}
    host.raise_xid(4, 31)
    report = watcher.report(lambda report: report.application_xids)
    assert (report.findings, WatchSource.XIDS in report.seen) == ([], True)
    assert watcher.children()
    host.answer()
    until(lambda: not watcher.children())


def test_on_a_partly_used_node_it_keeps_no_gpu_open_and_says_that_xids_are_unseen(host):
    host.answer(busy=[4, 5])
    watcher = host.start("--no-kernel-log", "--interval", "600")
    report = watcher.report(lambda report: WatchSource.XIDS not in report.seen)
    assert "not listening to GPU 4, 5" in {each.source: each.reason for each in report.unseen}[WatchSource.XIDS]
    until(lambda: not watcher.children())


def test_a_fatal_xid_is_heard_through_nvml_and_frees_the_gpus_for_a_reset(host):
    host.answer(busy=list(range(8)))
    watcher = host.start("--no-kernel-log", "--interval", "600")
    host.raise_xid(4, 119)
    [standing] = watcher.shows("GpuNeedsReset").findings
    assert (standing.finding.convicts, standing.finding.part.gpu) == (True, 4)
    until(lambda: not watcher.children())


def test_a_hung_driver_is_a_finding_holds_nothing_up_and_ends(host):
    host.tree.write("sys/module/nvidia")
    watcher = host.start("--interval", "0.2")
    host.answer(gpu5={"TotalEccErrors": "hangs"})
    watcher.report(lambda report: WatchSource.NVML not in report.seen)
    host.say(GSP_TIMEOUT)
    watcher.shows("NvmlHung", "GpuNeedsReset")
    assert len(watcher.children()) <= 2
    assert "nvmlDeviceGetTotalEccErrors on GPU 5" in json.dumps(watcher.printed())
    host.answer(init=18)  # a driver upgrade, which is no fault
    watcher.report(lambda report: any("mismatch" in each.reason for each in report.unseen))
    host.answer()
    watcher.shows("GpuNeedsReset")
    (host.tree.root / "sys/module/nvidia").unlink()
    assert "unloaded" in str(watcher.shows().unseen), "its faults go with it, and NVML is left alone"
    assert len(watcher.printed()) == 2


def test_idle_and_wrong_clients_do_not_push_the_operator_out(host):
    watcher = host.start()
    with ExitStack() as stack:
        clients = [stack.enter_context(socket.create_connection(("127.0.0.1", watcher.port), 60)) for _ in range(20)]
        clients[-1].sendall(b"GET /metrics HTTP/1.1\r\n\r\n")
        assert clients[-1].recv(100).startswith(b"HTTP/1.1 404")
        assert clients[0].recv(100) == b""
        host.say(GSP_TIMEOUT)
        watcher.shows("GpuNeedsReset")


def test_with_nothing_to_see_it_says_so_imports_no_torch_and_follows_a_log_that_comes_later(tmp_path):
    log, pipes = tmp_path / "later", {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-X", "importtime", *COMMAND[1:], "--kernel-log", log], **pipes) as process:
        try:
            notes = []
            while "unseen: kernelLog" not in (line := process.stderr.readline() or pytest.fail("it ended")):
                notes.append(line)
            assert "No such file" in line
            assert not {"torch", "aiohttp", "kopf"} & {note.split("|")[-1].strip() for note in notes}
            log.write_text(f"4,1,5,-;{FELL_OFF.format('0000:ee:00')}\n")
            assert "error GpuFellOffBus: GPU (0000:ee:00.0) of " in process.stdout.readline()
        finally:
            process.terminate()


@pytest.mark.parametrize("arguments", [("--listen", "http"), ("--state-dir", f"{__file__}/below")])
def test_wrong_use_is_named(arguments):
    ended = subprocess.run([*COMMAND, "--no-kernel-log", *arguments], capture_output=True, text=True, timeout=60)
    assert (ended.returncode, arguments[0] in ended.stderr) == (2, True)
