"""The first thing that a newcomer runs."""

import re
import sys

import pytest

from tests.cluster import REPO, run, tool

pytestmark = pytest.mark.control_plane


def demo(folder, *story):
    tool("kubectl")
    env = {"TMPDIR": folder, "CUDA_VISIBLE_DEVICES": ""}
    return run(sys.executable, "-m", "tests.demo", *story, cwd=REPO, env=env).stdout


def test_the_demo_goes_from_a_failed_job_to_its_node_and_cleans_up(tmp_path):
    shown = demo(tmp_path)
    words = " ".join(shown.split())

    assert "Stand-ins" in shown
    assert re.search(r"ApplicationFault on node\d\..*No node is tested\..*KeyError: 'learning_rate'", words)
    assert re.findall(r"(node\d) is tainted", words) == ["node3"]
    assert re.search(r"The test is in: \w+ on node3\.", words)
    assert "Its retry ran on node1, node2, node4." in words
    assert re.findall(r"^(node\d) +Unhealthy", shown, re.MULTILINE) == ["node3"]
    assert not list(tmp_path.glob("gpuhealth-*"))


def test_an_example_check_taints_the_faulty_node_alone(tmp_path):
    shown = demo(tmp_path, "check")

    assert "condition met" in shown
    assert re.findall(r"^(node\d) +gpuhealth.dev/unhealthy", shown, re.MULTILINE) == ["node3"]
    assert re.findall(r"^(node\d) +Healthy", shown, re.MULTILINE) == ["node1", "node2", "node4"]
