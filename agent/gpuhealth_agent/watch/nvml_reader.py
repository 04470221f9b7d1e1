"""The child that reads every GPU from NVML once, and then listens for Xids while jobs are using all of them.

An open GPU cannot be reset, split or given a new driver. Neither can one that a job is using, so listening then blocks
nothing new. NVML cannot be told to open only some: with NVML_INIT_FLAG_NO_ATTACH it finds no GPU, by any name.
The child leaves within a second of a job, and anyway when the next child is due.
"""

import time

from gpuhealth.rules.hardware.gpu import awaits_reset
from gpuhealth.rules.xid import classify_xid
from gpuhealth_agent.hardware import sysfs
from gpuhealth_agent.hardware.nvml.events import XidEvents
from gpuhealth_agent.hardware.nvml.health import is_in_use, read_gpu
from gpuhealth_agent.hardware.nvml.survey import is_guest, open_devices
from gpuhealth_agent.watch.child import ChildLine
from gpuhealth_agent.watch.readings import ChildMessage

LOOK_S = 1.0  # between looks at whether the job is still there
MOST_QUEUED = 256


def read_nvml(line: ChildLine, *, wants_xids: bool, may_stay: bool) -> None:
    inventory, devices = open_devices(line.doing)
    events = XidEvents(devices) if wants_xids and devices else None  # first, so that less goes unheard
    inventory.gpus = gpus = [read_gpu(device) for device in devices]
    inventory.virtual_machine = is_guest(devices) or None
    line.doing("reading sysfs")
    sysfs.add_gpus_on_bus(inventory)
    line.send(ChildMessage(inventory=inventory))
    if events is None:
        return
    told: set[tuple[int, int]] = set()
    busy = [gpu.index for gpu in gpus if gpu.busy]
    # A broken GPU may look busy for good, and somebody is about to reset it.
    is_well = _tell_queued(line, events, told, 0) and not any(map(awaits_reset, gpus))
    stays = is_well and may_stay and len(busy) == len(gpus)
    heard = {device.index for device in events.devices if stays}
    line.send(ChildMessage(deaf_to=[index for index in busy if index not in heard]))
    if heard:
        _listen(line, events, told, is_coherent=any(gpu.coherent_memory for gpu in gpus))


def _listen(line: ChildLine, events: XidEvents, told: set[tuple[int, int]], *, is_coherent: bool) -> None:
    while line.is_wanted():
        if not _tell_queued(line, events, told, min(LOOK_S, line.until - time.monotonic())):
            return
        if not all(is_in_use(device, is_coherent=is_coherent) for device in events.devices):
            break
    _tell_queued(line, events, told, 0)


def _tell_queued(line: ChildLine, events: XidEvents, told: set[tuple[int, int]], seconds: float) -> bool:
    """Sends each new Xid of the next seconds. False if one of them calls for a reset."""
    end, is_well = time.monotonic() + seconds, True
    for _ in range(MOST_QUEUED if events.devices else 0):
        line.doing("nvmlEventSetWait")
        left = end - time.monotonic() if is_well else 0
        if (event := events.wait(max(1, int(left * 1000)))) is None:
            time.sleep(max(0, end - time.monotonic()) if is_well else 0)  # the wait may end early, and must not spin
            break
        if event not in told:
            told.add(event)
            line.send(ChildMessage(xid=event))
            is_well &= not classify_xid(event[1]).hardware
    return is_well
