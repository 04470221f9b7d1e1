"""libnvidia-ml, by default for eight H100s. It stands under the real pynvml, where the C library would."""

import ctypes
import json
import time
from dataclasses import dataclass, field
from pathlib import Path

import pynvml

OK, NOT_SUPPORTED, NO_PERMISSION, TOO_SMALL, TIMEOUT, LOST, UNKNOWN = 0, 3, 4, 7, 10, 15, 999
GIB = 1 << 30
RECOVERY_ACTION, NVLINK_REPLAY, NVLINK_RECOVERY, NVLINK_CRC = 230, 161, 162, 163


def uuid(index):
    return f"GPU-{index:08x}-1ad2-119d-d08f-7049e7f217f0"


def address(index):
    return f"0000:{0x1B + index * 0x10:02x}:00.0"


def healthy(index):
    """Each call's answer: a number, several, text, a structure's fields, or a function that gives one of those."""
    return {
        "UUID": uuid(index),
        "Name": "NVIDIA H100 80GB HBM3",
        "Serial": f"16500000{index:05}",
        "BoardPartNumber": "692-2G520-0200-000",
        "VbiosVersion": "96.00.99.00.01",
        "PciInfo": {"busId": f"0000{address(index)}".upper().encode()},
        "MemoryInfo": {"total": 80 * GIB, "used": 1 << 20},
        "PowerManagementDefaultLimit": 700_000,
        "MaxPcieLinkWidth": 16,
        "MaxPcieLinkGeneration": 5,
        "CurrPcieLinkWidth": 16,
        "CurrPcieLinkGeneration": 5,
        "Temperature": 48,
        "MigMode": [0, 0],
        "TotalEccErrors": 0,
        "SramEccErrorStatus": {"bThresholdExceeded": 0},
        "RemappedRows": [0, 0, 0, 0],
        "CurrentClocksEventReasons": 0x1 | 0x4,  # idle and the power cap
        "NvLinkState": links(18),
        "NvLinkRemoteDeviceType": pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH,
        "TopologyCommonAncestor": pynvml.NVML_TOPOLOGY_SYSTEM,
        "GpuFabricInfoV": {"state": 3, "status": 0},
        "FieldValues": {RECOVERY_ACTION: 0, NVLINK_REPLAY: 0, NVLINK_RECOVERY: 0, NVLINK_CRC: 0},
        "ComputeRunningProcesses": 0,
        "RegisterEvents": [],
    }


def links(up, installed=18):
    return lambda link: int(link < up) if link < installed else Fails(pynvml.NVML_ERROR_INVALID_ARGUMENT)


@dataclass(frozen=True)
class Fails:
    code: int


def hangs(*_):
    time.sleep(3600)


@dataclass
class FakeNvml:
    gpus: list = field(default_factory=lambda: [healthy(index) for index in range(8)])
    init_status: int = OK
    xid_file: Path | None = None  # each line "GPU XID" that is added to it is an event
    _events_told: int = 0

    def install(self, patch=setattr):
        patch(pynvml, "nvmlLib", self)
        patch(pynvml, "_nvmlGetFunctionPointer_cache", {})
        return self

    def __getattr__(self, function):
        if not function.startswith("nvmlDevice"):
            raise AttributeError(function)
        name = function.removeprefix("nvmlDevice").removeprefix("Get").partition("_v")[0]
        return lambda handle, *arguments: self._answer(name, self.gpus[index_of(handle)], arguments)

    def nvmlInitWithFlags(self, _flags):
        return self.init_status

    def nvmlShutdown(self):
        return OK

    def nvmlSystemGetDriverVersion(self, text, _size):
        text.value = b"580.178.04"
        return OK

    def nvmlDeviceGetCount_v2(self, count):
        count._obj.value = len(self.gpus)
        return OK

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        _point(handle._obj, index.value)
        return self.gpus[index.value].get("Handle", Fails(OK)).code

    def nvmlEventSetCreate(self, _events):
        return OK

    def nvmlEventSetWait_v2(self, _events, event, _milliseconds):
        lines = self.xid_file.read_text().splitlines() if self.xid_file else []
        if len(lines) <= self._events_told:
            time.sleep(0.01)
            return TIMEOUT
        index, event._obj.eventData = map(int, lines[self._events_told].split())
        _point(event._obj.device, index)
        self._events_told += 1
        return OK

    def _answer(self, name, gpu, arguments):
        answer = gpu.get(name, gpu.get("Otherwise", Fails(NOT_SUPPORTED)))
        answer = answer(arguments[0]) if callable(answer) else answer
        if isinstance(answer, Fails):
            return answer.code
        outputs = [argument._obj for argument in arguments if hasattr(argument, "_obj")]
        if name == "FieldValues":
            for each in outputs[0]:
                _fill(each, answer.get(each.fieldId))
        elif isinstance(answer, str):
            arguments[0].value = answer.encode()
        elif isinstance(answer, dict):
            for member, value in answer.items():
                setattr(outputs[0], member, value)
        else:
            for output, value in zip(outputs, answer if isinstance(answer, list | tuple) else [answer], strict=False):
                output.value = value
        asks_for_size = arguments and arguments[-1] is None
        return TOO_SMALL if asks_for_size and answer else OK


def _fill(field_value, answer):
    """A field that is read for each link may be given as a function of the link."""
    answer = answer(field_value.scopeId) if callable(answer) else answer
    field_value.nvmlReturn = NOT_SUPPORTED if answer is None else OK
    field_value.valueType, field_value.value.ullVal = pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG_LONG, answer or 0


def _point(handle, index):
    ctypes.c_void_p.from_buffer(handle).value = index + 1


def index_of(handle):
    return ctypes.cast(handle, ctypes.c_void_p).value - 1


def install_in_children(folder, monkeypatch, root, hanging=None):
    """Every Python that is started from now on has the fake, and `root` for a sysfs. Returns the file of Xids."""
    xid_file = folder / "xids"
    xid_file.touch()
    settings = json.dumps([str(root), str(xid_file), hanging])
    (folder / "sitecustomize.py").write_text(f"import fake_nvml\nfake_nvml.start_up({settings!r})\n")
    (folder / "fake_nvml.py").symlink_to(__file__)
    monkeypatch.setenv("PYTHONPATH", str(folder))
    return xid_file


def start_up(settings):
    from gpuhealth_agent.hardware import sysfs

    root, xid_file, hanging = json.loads(settings)
    sysfs.ROOT = Path(root)
    nvml = FakeNvml(xid_file=Path(xid_file)).install()
    if hanging:
        nvml.gpus[5][hanging] = hangs


class FollowingNvml(FakeNvml):
    """Its answers come from a file, so that a test can change them under a process that is running."""

    def __init__(self, folder):
        super().__init__(xid_file=folder / "xids")
        self._folder = folder
        self.xid_file.touch()

    def nvmlInitWithFlags(self, flags):
        self._load()
        self._events_told = len(self.xid_file.read_text().splitlines())  # NVML has no memory of earlier ones
        return super().nvmlInitWithFlags(flags)

    def nvmlEventSetWait_v2(self, events, event, milliseconds):
        time.sleep(milliseconds.value / 1000)
        self._load()
        return super().nvmlEventSetWait_v2(events, event, milliseconds)

    def _load(self):
        text = (self._folder / "nvml.json").read_text()
        if text == vars(self).get("_text"):
            return
        self._text, settings = text, json.loads(text)
        self.init_status = settings.get("init", OK)
        self.gpus = [healthy(index) for index in range(8)]
        for index in settings.get("busy", ()):
            self.gpus[index]["MemoryInfo"]["used"] = 60 * GIB
        self.gpus[5] |= {name: hangs if it == "hangs" else it for name, it in settings.get("gpu5", {}).items()}


def follow(folder):
    """`nvml.json` there may hold `init` (a status), `busy` (indexes) and `gpu5` (answers by call, or "hangs")."""
    from gpuhealth_agent.hardware import sysfs

    sysfs.ROOT = Path(folder, "root")
    FollowingNvml(Path(folder)).install()
