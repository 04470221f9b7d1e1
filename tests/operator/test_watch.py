import asyncio
from contextlib import asynccontextmanager

import pytest

from gpuhealth_operator.kube import watch
from gpuhealth_operator.kube.client import ApiError
from gpuhealth_operator.kube.store import Store
from tests.operator.scene import node_body


class ScriptEnded(Exception):
    pass


class ScriptedApi:
    """Each watch gives one list's events, and then fails with the status that ends the list."""

    def __init__(self, listed, *watches):
        self.calls, self._listed, self._watches = [], listed, iter(watches)

    async def pages(self, kind, **_):
        self.calls.append("list")
        yield {"metadata": {"resourceVersion": "5"}, "items": list(self._listed)}

    @asynccontextmanager
    async def watch(self, kind, **query):
        self.calls.append(f"watch from {query['resourceVersion']}")
        if not (script := next(self._watches, None)):
            raise ScriptEnded
        *events, status = script

        async def stream():
            for event in events:
                yield event
            raise ApiError(status, "it failed")

        yield stream()


def node(name, version):
    body = node_body(name)
    body["metadata"]["resourceVersion"] = str(version)
    return body


def followed(api):
    """The nodes that are known once the script has ended."""
    store = Store("default")
    with pytest.raises(ScriptEnded):
        asyncio.run(watch.follow(api, store, store.nodes))
    return set(store.nodes.items)


def test_a_watch_resumes_after_a_lost_connection_and_lists_again_only_after_a_gap():
    api = ScriptedApi([node("node1", 1)], [("ADDED", node("node2", 7)), 0], [410])
    assert followed(api) == {"node1", "node2"}
    assert api.calls == ["list", "watch from 5", "watch from 7", "list", "watch from 5"]


@pytest.mark.parametrize("status", [401, 403, 404, 503])
def test_a_refused_watch_is_tried_again_without_a_list(status):
    api = ScriptedApi([node("node1", 1)], [status])
    assert followed(api) == {"node1"}
    assert api.calls == ["list", "watch from 5", "watch from 5"]


def test_the_watch_of_records_ends_when_their_crd_has_gone():
    store = Store("default")
    with pytest.raises(ApiError):
        asyncio.run(watch.follow(ScriptedApi([], [404]), store, store.records))


def test_an_object_that_cannot_be_read_stops_no_watch(caplog):
    odd = node("odd", 6) | {"status": {"conditions": [{}]}}
    api = ScriptedApi([odd, node("node1", 1)], [("MODIFIED", odd), ("ADDED", node("node2", 7)), 0])
    assert followed(api) == {"node1", "node2"}
    assert "Cannot read nodes odd" in caplog.text
