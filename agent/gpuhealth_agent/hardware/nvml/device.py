"""One GPU as NVML knows it. A call that fails, or that this driver or this pynvml lacks, gives None: unknown."""

from collections.abc import Callable, Sequence
from typing import Any

import pynvml

from gpuhealth.model.hardware import Slowdown

SLOWDOWN_BITS = {
    Slowdown.HARDWARE: 0x08,
    Slowdown.HARDWARE_THERMAL: 0x40,
    Slowdown.POWER_BRAKE: 0x80,
    Slowdown.SOFTWARE_THERMAL: 0x20,
}
RESET_REQUIRED = 16
WIDE_VALUE_TYPES = (pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG, pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG_LONG)


class Device:
    def __init__(self, index: int, doing: Callable[[str], None] = lambda _: None) -> None:
        """`doing` is given each call's name before it is made, so that a hang can be reported by name."""
        self.index, self._doing = index, doing
        self.errors: dict[int, str] = {}  # every kind of error so far, by NVML's number
        self.handle = self._call("nvmlDeviceGetHandleByIndex", index)

    def get(self, name: str, *arguments: object) -> Any:
        return self.call(f"Get{name}", *arguments)

    def call(self, name: str, *arguments: object) -> Any:
        return None if self.handle is None else self._call(f"nvmlDevice{name}", self.handle, *arguments)

    def field(self, field_id: int) -> int | None:
        return self.fields([(field_id, 0)])[0]

    def fields(self, wanted: Sequence[tuple[int, int]]) -> list[int | None]:
        """Each is a field's number and its scope, such as a link. One call reads them all."""
        values = self.get("FieldValues", list(wanted))
        return [_field_value(value) for value in values] if values else [None] * len(wanted)

    def slowdown(self) -> list[Slowdown] | None:
        reasons = self.get("CurrentClocksEventReasons")
        if reasons is None:  # its name before driver 535
            reasons = self.get("CurrentClocksThrottleReasons")
        return None if reasons is None else [reason for reason, bit in SLOWDOWN_BITS.items() if reasons & bit]

    def lost(self) -> str | None:
        """Drivers say either "GPU is lost" or, when asked for its handle, "Unknown Error"."""
        without_handle = self.errors.get(pynvml.NVML_ERROR_UNKNOWN) if self.handle is None else None
        return self.errors.get(pynvml.NVML_ERROR_GPU_IS_LOST) or without_handle

    def is_forbidden(self) -> bool:
        """A cgroup keeps it for another job."""
        return self.handle is None and pynvml.NVML_ERROR_NO_PERMISSION in self.errors

    def _call(self, function: str, *arguments: object) -> Any:
        if not hasattr(pynvml, function):
            return None
        self._doing(f"{function} on GPU {self.index}")
        try:
            return getattr(pynvml, function)(*arguments)
        except pynvml.NVMLError as error:
            self.errors[error.value] = str(error)
            return None
        except pynvml.NVMLLibraryMismatchError:  # how a few calls say that the driver lacks them
            return None


def _field_value(field: Any) -> int | None:
    if field.nvmlReturn != pynvml.NVML_SUCCESS:
        return None
    return int(field.value.ullVal if field.valueType in WIDE_VALUE_TYPES else field.value.uiVal)
