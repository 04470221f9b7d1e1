"""`make demo`: a job dies of one bad node, that node is taken away, and the retry finishes on the others.

`make demo-check` has no job: an admin's check finds the same node.

Neither needs root or containers. Where torch sees a GPU, the four nodes share it and are tested with real NCCL.
"""

import json
import os
import shlex
import sys
import textwrap
import time
from dataclasses import dataclass

import yaml

from tests.cluster import REPO, ControlPlane, Daemon, StandInKubelets, Unavailable, free_port, run, tool, wait_for
from tests.cluster.processes import SCRIPTS
from tests.jobs import training
from tests.jobs.training import NAMESPACE, ending, explanations, nodes_of

NODES, FAULTY = 4, "node3"
TAINT, HOLD = "gpuhealth.dev/unhealthy", "gpuhealth.dev/hold"
CHECK = "examples/failed-jobs.yaml"
SETTINGS = {"jobs": {"readLogs": True}, "quarantine": {"maxSuspects": 3}}
CONTAINER = {"image": "local", "resources": {"limits": {"nvidia.com/gpu": 1}}}
FIRST_GPU = "import torch; torch.cuda.is_available() and print(torch.cuda.get_device_name(0))"
# To break a real link takes root. This does to the job what the drill does to an agent: it sends nothing, and waits.
BAD_LINK = """
import os, torch.distributed as dist
if os.environ.get("GPUHEALTH_DRILL"):
    dist.all_reduce = lambda tensor: dist.recv(tensor, (dist.get_rank() + 1) % dist.get_world_size())
"""


@dataclass(frozen=True)
class DemoHost:
    gpu: str  # its model; empty where there is none

    def describe(self):
        real = f"NCCL on one {self.gpu}" if self.gpu else "their collectives"
        gpus = "one GPU for four" if self.gpu else "gloo on CPUs for NCCL on GPUs"
        return f"""\
Real:       etcd, the API server, the scheduler and the Job controller, on loopback; the operator;
            the agents and {real}; any training job, on gloo.
Stand-ins:  local processes for kubelets and containers, loopback for the network, {gpus}.
The fault:  a drill hangs {FAULTY} in its first large message, as a bad link would. The operator is not told.
"""

    def add_node(self, kubelets, name):
        env = {}
        if self.gpu:
            # NCCL takes processes with different host ids for different machines, so they may share a GPU.
            first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
            env |= {"NCCL_HOSTID": name, "NCCL_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": first_gpu}
        kubelets.add_node(name, allocatable={"nvidia.com/gpu": 1}, env=env, logs=True)

    def check(self):
        check = yaml.safe_load((REPO / CHECK).read_text())
        check["spec"]["backend"] = "nccl" if self.gpu else "gloo"
        return check


class Story:
    """Prints what happens, as the cluster shows it, with the time since the job was created."""

    def __init__(self, cluster, operator):
        self.cluster, self.api, self.operator = cluster, cluster.api, operator

    def first_test(self, check):
        print(f"Applying {CHECK}, which tests the nodes once...")
        self.api.create("gpuhealthchecks", check)
        self.operator.wait_for(lambda: self.api.list("gpunodehealths"), "it began")
        phase = self.cluster.completed_check(check["metadata"]["name"])["phase"]
        wait_for(lambda: not self.api.list("pods"), "the agent pods to go")
        print(f"  {phase}")

    def follow(self, job):
        """Until the job has ended, and its owner has heard all."""
        name, told, began = job["metadata"]["name"], set(), time.monotonic()
        self.api.create("jobs", job)

        def is_over():
            end = ending(self.api, name)
            for line in self._facts(name, job["spec"]["parallelism"], end):
                if line not in told:
                    told.add(line)
                    print(
                        textwrap.fill(
                            line, 110, initial_indent=f"{time.monotonic() - began:4.0f} s  ", subsequent_indent=" " * 8
                        )
                    )
            events = explanations(self.api, name)
            return end and events and (len(events) > 1 or not self.api.list("pods", "default")) and events

        self.operator.wait_for(is_over, f"job {name} ended", timeout=300)

    def _facts(self, name, size, end):
        if len(running := nodes_of(self.api, name, "Running")) == size and not end:
            yield f"Job {name} runs on {', '.join(running)}."
        if nodes_of(self.api, name, "Failed"):
            yield f"Job {name} has crashed."
        if self.api.list("pods", "default") and (held := self.tainted(HOLD)) and not self.tainted(TAINT):
            yield f"Held, so that no retry lands there, and being tested: {', '.join(held)}."
        for node in self.tainted(TAINT):
            yield f"{node} is tainted."
        for message in explanations(self.api, name):
            yield f"Event JobExplained: {message}"
        if end == "Complete":
            yield f"Job {name} is complete. Its retry ran on {', '.join(nodes_of(self.api, name, 'Succeeded'))}."

    def tainted(self, key):
        nodes = self.api.list("nodes")
        return [n["metadata"]["name"] for n in nodes if any(t["key"] == key for t in n["spec"].get("taints", []))]

    def runs(self):
        return {entry["run"] for each in self.api.list("gpunodehealths") for entry in each["status"]["checks"]}

    def show(self, *arguments, until="\0"):
        print(f"\n$ kubectl {shlex.join(arguments)}")
        # The plugin calls kubectl by name, and this machine may have none of its own.
        path = os.pathsep.join([str(SCRIPTS), str(tool("kubectl").parent), os.environ["PATH"]])
        done = self.cluster.kubectl(*arguments, cwd=REPO, check=False, env={"PATH": path})
        print((done.stdout.partition(until)[0] + done.stderr).rstrip())

    def show_verdict(self):
        """Returns what is wrong with it, if anything is."""
        self.show("get", "gpunodehealths")
        self.show("gpuhealth", "status", FAULTY, until="Measured on")
        tainted = self.tainted(TAINT)
        return None if tainted == [FAULTY] else f"{FAULTY} alone should be tainted, not {tainted}"


def tell_check(story, machine, kubelets):
    """Returns what went wrong, if anything did."""
    kubelets.nodes[FAULTY].env["GPUHEALTH_DRILL"] = "hang"
    story.show("apply", "-f", "examples/check.yaml" if machine.gpu else "examples/gloo.yaml")
    story.show("wait", "gpuhealthchecks", "--all", "--for=condition=Complete", "--timeout=5m")
    story.show("get", "gpuhealthchecks")
    story.show("get", "nodes", "-o", "custom-columns=NAME:.metadata.name,TAINTS:.spec.taints[*].key")
    return story.show_verdict()


def tell_failed_job(story, machine, kubelets):
    """Returns what went wrong, if anything did."""
    story.first_test(machine.check())
    runs = story.runs()

    print("\n1. A job has a typo.")
    story.follow(training.job("typo", training.TYPO, CONTAINER))
    if story.runs() != runs or story.api.list("pods", "default"):
        return "the typo should have cost no test"

    print(f"\n2. {FAULTY} goes bad, and a training job starts on three nodes.")
    kubelets.nodes[FAULTY].env["GPUHEALTH_DRILL"] = "hang"
    with training.master_lookup(story.api, "127.0.0.1", "train") as lookup:
        env = {"MASTER_LOOKUP": lookup, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
        story.follow(training.job("train", BAD_LINK + training.TRAIN, CONTAINER, 3, 1, FAULTY, env=env))
    retried = ending(story.api, "train") == "Complete"
    return story.show_verdict() or (None if retried else "the retry should have finished")


STORIES = {
    "failed-job": (tell_failed_job, "at the cost of one attempt of one job"),
    "check": (tell_check, "before any job ran on it"),
}


def main(story="failed-job"):
    tell, outcome = STORIES[story]
    machine = DemoHost(run(sys.executable, "-c", FIRST_GPU, check=False).stdout.strip())
    print(machine.describe())
    tool("kubectl")
    started = time.monotonic()
    print(f"Starting a control plane, {NODES} nodes and the operator...")
    with ControlPlane(controller_manager=True) as cluster, StandInKubelets(cluster) as kubelets:
        for number in range(1, NODES + 1):
            machine.add_node(kubelets, f"node{number}")
        cluster.install_crds(REPO / "crds")
        cluster.api.create("namespaces", {"metadata": {"name": NAMESPACE}})
        (settings := cluster.folder / "operator.yaml").write_text(json.dumps(SETTINGS))
        command = ["gpuhealth-operator", f"--config={settings}", "--host=127.0.0.1", f"--port={free_port()}"]
        with Daemon(*command, env=cluster.env, log=cluster.folder / "operator.log") as operator:
            if wrong := tell(Story(cluster, operator), machine, kubelets):
                sys.exit(f"{operator.output()}\nThe demo went wrong: {wrong}.")
    took = time.monotonic() - started
    print(f"\n{FAULTY} was found, {outcome}. All is cleaned up. That took {took:.0f} s.")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    try:
        main(*sys.argv[1:])
    except Unavailable as reason:
        sys.exit(f"The demo cannot run here: {reason}")
    except KeyboardInterrupt:
        sys.exit("\nInterrupted. Everything is cleaned up.")
