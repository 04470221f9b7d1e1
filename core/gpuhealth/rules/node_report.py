"""Applies every rule that needs no peer to one node's probe report."""

from gpuhealth.model.findings import Backend, Finding
from gpuhealth.model.hardware import Inventory
from gpuhealth.model.probes import Probe
from gpuhealth.rpc.protocol import NodeReport
from gpuhealth.rules.builder import FindingBuilder, merged
from gpuhealth.rules.hardware.gpu import load_faults
from gpuhealth.rules.hardware.inventory import inventory_faults
from gpuhealth.rules.hardware.p2p import matrix_faults
from gpuhealth.rules.rank_failures import rank_failure


def faults(node: str, probe: Probe, report: NodeReport, inventory: Inventory | None, backend: Backend) -> list[Finding]:
    """Findings from the answer to a LocalRequest, worst first, each code once for a part."""
    if report.unavailable is not None or backend is Backend.GLOO:
        return []
    about = FindingBuilder(node, probe)
    inventory = report.inventory or inventory or Inventory()
    found: list[Finding] = []
    if report.inventory is not None:
        found += inventory_faults(about, inventory)
    for rank in report.ranks:
        if rank.peer_copies:
            found += matrix_faults(about, rank.peer_copies, inventory)
        where = about if rank.gpu is None else about.narrowed(inventory.gpu(rank.gpu).part())
        if rank.gpu is not None and rank.under_load is not None:
            gpu = inventory.gpu(rank.gpu)
            found += load_faults(where, gpu, rank.under_load, virtual_machine=bool(inventory.virtual_machine))
        if failure := rank_failure(where, rank):
            found.append(failure)
    return merged(found)
