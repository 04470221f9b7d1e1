"""What the kernel says about the host and its PCIe devices. It needs no driver, and what cannot be read is unknown."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpuhealth.model.hardware import Inventory

ROOT = Path("/")

NVIDIA = "0x10de"
DISPLAY_CLASSES = ("0x0300", "0x0302")  # not its audio functions, bridges or NVSwitches
PCI_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
IOMMU_MODES = {"identity": "passthrough", "DMA": "translated", "DMA-FQ": "translated"}

EXTENDED_CAPABILITIES = 0x100
ACS_CAPABILITY = 0x000D
ACS_REDIRECTS = 0b1100  # peer requests and peer completions


def has_nvidia_hardware() -> bool:
    """True also where the driver is broken or absent. Sandboxes and WSL show no PCI bus, only the driver's files."""
    return bool(gpus_on_bus()) or any(
        (ROOT / path).exists() for path in ("dev/nvidiactl", "dev/nvidia0", "usr/lib/wsl/lib/libcuda.so.1")
    )


def gpus_on_bus() -> list[str]:
    return sorted(
        device.name
        for device in ROOT.glob("sys/bus/pci/devices/*")
        if read_text(device / "vendor") == NVIDIA and read_text(device / "class").startswith(DISPLAY_CLASSES)
    )


def gpus_like(addresses: list[str]) -> list[str]:
    """The GPUs that the driver ought to list beside these: not a display card, nor one kept for a virtual machine."""
    models = {read_text(_device(address) / "device") for address in addresses}
    return [
        address
        for address in gpus_on_bus()
        if read_text(_device(address) / "device") in models and not _is_set_aside(_device(address))
    ]


def add_gpus_on_bus(inventory: "Inventory") -> None:
    """What the bus and /dev hold, to set beside the GPUs that the driver listed."""
    addresses = [gpu.pci for gpu in inventory.gpus if gpu.pci]
    on_bus = gpus_like(addresses) or gpus_on_bus()
    inventory.gpus_on_bus = len(on_bus) or None
    inventory.unlisted_gpus = [address for address in on_bus if address not in addresses] or None
    inventory.gpu_device_files = gpu_device_files()


def shows_bus() -> bool:
    return (ROOT / "sys/bus/pci/devices").is_dir()


def is_on_bus(address: str) -> bool:
    return _device(address).exists()


def pcie_path(address: str) -> list[str]:
    """The device, then each port above it."""
    return [address, *(port.name for port in _ports_above(address))]


def fatal_pcie_errors(address: str) -> int | None:
    """Since boot. None where the firmware or a hypervisor keeps error reporting (AER) to itself."""
    total = re.search(r"^TOTAL_ERR_FATAL (\d+)", read_text(_device(address) / "aer_dev_fatal"), re.MULTILINE)
    return int(total[1]) if total else None


def gpu_device_files() -> int:
    return sum(map(may_open, ROOT.glob("dev/nvidia[0-9]*")))


def has_imex_channel() -> bool:
    return any(map(may_open, ROOT.glob("dev/nvidia-caps-imex-channels/channel*")))


def boot_id() -> str | None:
    return read_text(ROOT / "proc/sys/kernel/random/boot_id") or None


def may_open(device: Path) -> bool:
    """The kernel's answer covers the devices that a cgroup withholds."""
    return os.access(device, os.R_OK | os.W_OK)


def has_nvidia_module() -> bool:
    return (ROOT / "sys/module/nvidia").exists()


def nvidia_module_loaded() -> bool:
    """Also in a sandbox, which shows only the driver's files."""
    return has_nvidia_module() or any(
        (ROOT / path).exists() for path in ("proc/driver/nvidia/version", "dev/nvidiactl")
    )


def is_virtual_machine() -> bool | None:
    """x86 says so in a flag. Other processors do not say."""
    flags = re.search(r"^flags\s*:(.*)", read_text(ROOT / "proc/cpuinfo"), re.MULTILINE)
    return "hypervisor" in flags[1].split() if flags else None


def slot_width(address: str) -> int | None:
    """The lanes that the port above a device has. NVML's maximum often ignores a narrow slot."""
    width = next((read_text(port / "max_link_width") for port in _ports_above(address)), "")
    return int(width) if width.isdigit() and int(width) else None


def iommu_mode(addresses: list[str]) -> str | None:
    devices = [_device(address) for address in addresses if _device(address).exists()]
    modes = {
        IOMMU_MODES.get(read_text(device / "iommu_group/type")) if (device / "iommu_group").exists() else "off"
        for device in devices
    }
    return next((mode for mode in ("translated", "passthrough", "off") if mode in modes), None)


def acs_redirecting(addresses: list[str]) -> list[str] | None:
    """Switch ports above these devices that redirect. Root ports do not matter: there, traffic is at the CPU anyway."""
    ports = {port for address in addresses for port in _ports_above(address)[:-1]}
    states = {port.name: _acs_redirects(port) for port in ports}
    if all(state is None for state in states.values()):
        return None
    return sorted(name for name, redirects in states.items() if redirects)


def _is_set_aside(device: Path) -> bool:
    driver = device / "driver"
    return (device / "physfn").exists() or (driver.exists() and driver.resolve().name != "nvidia")


def _acs_redirects(port: Path) -> bool | None:
    """Walks the extended capabilities, which only a reader with CAP_SYS_ADMIN is shown."""
    config = _bytes(port / "config")
    if len(config) <= EXTENDED_CAPABILITIES:
        return None
    offset, seen = EXTENDED_CAPABILITIES, set()
    while offset >= EXTENDED_CAPABILITIES and offset not in seen:
        seen.add(offset)
        header = int.from_bytes(config[offset : offset + 4], "little")
        if header & 0xFFFF == ACS_CAPABILITY:
            return bool(int.from_bytes(config[offset + 6 : offset + 8], "little") & ACS_REDIRECTS)
        offset = header >> 20
    return False


def _ports_above(address: str) -> list[Path]:
    """From the nearest up to the root port."""
    return [parent for parent in _device(address).resolve().parents if PCI_ADDRESS.fullmatch(parent.name)]


def _device(address: str) -> Path:
    return ROOT / "sys/bus/pci/devices" / address


def read_text(path: Path) -> str:
    return _bytes(path).decode(errors="replace").strip()


def _bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""
