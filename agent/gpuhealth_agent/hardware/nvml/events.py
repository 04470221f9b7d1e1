"""NVML's Xid events. It tells only a process that has the GPU open and was already listening."""

import time
from collections.abc import Iterable

import pynvml

from gpuhealth_agent.hardware.nvml.device import Device


class XidEvents:
    def __init__(self, devices: Iterable[Device]) -> None:
        self.devices: list[Device] = []  # those that it hears
        try:
            self._events = pynvml.nvmlEventSetCreate()
        except pynvml.NVMLError:
            return
        for device in devices:
            device.call("RegisterEvents", pynvml.nvmlEventTypeXidCriticalError, self._events)
            if not device.errors:
                self.devices.append(device)

    def wait(self, milliseconds: int) -> tuple[int, int] | None:
        """The next event's GPU, or -1, and its Xid."""
        try:
            event = pynvml.nvmlEventSetWait_v2(self._events, milliseconds)
        except pynvml.NVMLError as error:
            time.sleep(0 if error.value == pynvml.NVML_ERROR_TIMEOUT else milliseconds / 1000)
            return None
        # By handle, since a GPU that has fallen off the bus answers no questions.
        index = next((each.index for each in self.devices if bytes(each.handle) == bytes(event.device)), -1)
        return index, event.eventData
