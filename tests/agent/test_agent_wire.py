"""The server and the client against each other, and each against a peer that misbehaves. No rank runs here."""

import asyncio
import gc
import gzip
import json
import weakref
from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from gpuhealth.rpc.client import HttpFleet
from gpuhealth.rpc.connection import AgentAddress
from gpuhealth.rpc.protocol import NodeReport, Outcome, RankReport
from gpuhealth.rpc.wire import About, JobRequest, token_sha256
from gpuhealth_agent.service.server import MOST_RUNNING, AgentServer
from tests.agent.helpers import INVENTORY, collective
from tests.cluster import free_port

HOST, TOKEN = "127.0.0.1", "a secret"
JOB = "/jobs/" + "0" * 32
JOB_REQUEST = JobRequest(node="a", request=INVENTORY).to_json()
PAIR = JobRequest(node="a", request=collective("ab")).to_json()


class Stub:
    """Answers at once, or, if it holds, when it is told to stop."""

    def __init__(self, holds=False, ready=True):
        self.requests, self.stops, self.holds, self.ready = [], asyncio.Queue(), holds, ready
        self.started = asyncio.Event()

    def about(self):
        return About(ready=self.ready)

    async def run(self, job_request, job):
        self.requests.append(job_request)
        self.started.set()
        if self.holds:
            job.publish(rendezvous=None)
            self.stops.put_nowait(await job.stops.get())
        gpus = job_request.request.gpus
        gpus = gpus[job_request.node] if isinstance(gpus, dict) else [None]
        return NodeReport(ranks=[RankReport(gpu=gpu, outcome=Outcome.OK) for gpu in gpus])


@asynccontextmanager
async def serving(runner, token=TOKEN, **options):
    service = AgentServer(runner, token_sha256(TOKEN))
    async with (
        service.listening(HOST, 0) as port,
        HttpFleet({"a": AgentAddress(HOST, port, token)}, **options) as fleet,
    ):
        yield fleet, service, port


async def call(port, method, path, token=TOKEN, **options):
    headers = {"Authorization": f"Bearer {token}"} if token is not None else {}
    async with aiohttp.request(method, f"http://{HOST}:{port}{path}", headers=headers, **options) as response:
        return response.status, await response.text()


@pytest.mark.parametrize("token", [None, "", "wrong", token_sha256(TOKEN), "sécret"])
async def test_nothing_but_healthz_answers_without_the_token(token):
    async with serving(stub := Stub()) as (_, service, port):
        last_call = service.last_call
        for method, path in [
            ("GET", "/about"),
            ("PUT", JOB),
            ("GET", JOB),
            ("POST", JOB + "/stop"),
            ("POST", "/reach"),
        ]:
            assert (await call(port, method, path, token, json=JOB_REQUEST))[0] == 401
        assert (await call(port, "GET", "/healthz", token))[0] == 200
        assert not stub.requests
        assert service.last_call == last_call  # strangers cannot keep it alive


async def test_an_agent_is_not_ready_until_torch_is_loaded():
    async with serving(Stub(ready=False)) as (fleet, _, port):
        assert (await call(port, "GET", "/healthz"))[0] == 503
        assert "loading torch" in (await fleet.wait_ready(2))["a"]


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        ("{", 400, "JSON"),
        ("[" * 100_000, 400, "JSON"),
        (JOB_REQUEST | {"command": "id"}, 400, "command"),
        (JOB_REQUEST | {"request": JOB_REQUEST["request"] | {"probe": "os:system"}}, 400, "probe"),
        (JOB_REQUEST | {"request": JOB_REQUEST["request"] | {"deadlineS": 1e9}}, 400, "deadlineS"),
        (PAIR | {"node": "c"}, 400, "does not name this node"),
        (PAIR | {"request": PAIR["request"] | {"env": {"LD_PRELOAD": "x"}}}, 400, "LD_PRELOAD"),
        (PAIR | {"request": PAIR["request"] | {"env": {"GPUHEALTH_DRILL": "hang"}}}, 400, "GPUHEALTH_DRILL"),
        (PAIR | {"rendezvous": {"address": "example.com", "ports": [1]}}, 400, "address"),
        (JOB_REQUEST | {"node": "x" * (1 << 20)}, 413, "size"),
    ],
    ids=range(10),
)
@pytest.mark.filterwarnings("ignore:Sending a large body")
async def test_a_bad_request_is_refused_with_its_cause(body, status, named):
    async with serving(stub := Stub()) as (_, _, port):
        answer = await call(port, "PUT", JOB, data=body if isinstance(body, str) else json.dumps(body))
        assert answer[0] == status
        assert named in answer[1]
        assert not stub.requests


async def test_probes_at_once_are_limited():
    async with serving(Stub(holds=True)) as (_, _, port):
        statuses = [(await call(port, "PUT", f"/jobs/{n:032x}", json=JOB_REQUEST))[0] for n in range(MOST_RUNNING + 1)]
        assert statuses == [200] * MOST_RUNNING + [429]


async def test_a_lost_answer_is_asked_for_again_and_the_probe_runs_once():
    async def relay_all_but_the_first(request):
        status, text = await call(port, request.method, request.path_qs, data=await request.read())
        if not dropped:
            dropped.append(text)
            request.transport.abort()
        return web.Response(status=status, text=text)

    dropped = []
    async with serving(stub := Stub()) as (fleet, _, port), RawTestServer(relay_all_but_the_first) as relay:
        fleet.add("a", AgentAddress(HOST, relay.port, TOKEN))
        assert (await fleet.probe("a", INVENTORY)).ok
    assert dropped
    assert len(stub.requests) == 1


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ({"text": "<html>"}, "malformed"),
        ({"text": '{"report": {"seconds": NaN}}'}, "malformed"),
        ({"text": '{"report": {"ranks": [{"gpu": 7, "outcome": "ok"}]}}'}, "not on the GPUs"),
        ({"body": b" " * (3 << 20)}, "over 2 MiB"),
        ({"body": gzip.compress(b" " * (16 << 20)), "headers": {"Content-Encoding": "gzip"}}, "over 2 MiB"),
        ({"status": 307, "headers": {"Location": "/elsewhere"}}, "307"),
    ],
    ids=range(6),
)
async def test_a_bad_reply_makes_the_agent_unavailable(reply, reason):
    async def answer(_):
        return web.Response(**reply)

    async with RawTestServer(answer) as server, HttpFleet({"a": AgentAddress(HOST, server.port, TOKEN)}) as fleet:
        assert reason in (await fleet.probe("a", INVENTORY)).unavailable


async def test_a_wrong_token_and_an_absent_agent_are_told_apart():
    async with serving(Stub(), token="wrong") as (fleet, _, _):
        fleet.add("b", AgentAddress(HOST, free_port(), TOKEN))
        reasons = await fleet.wait_ready(2)
        assert "wrong token" in reasons["a"]
        assert "out of reach: Connection refused" in reasons["b"]
        assert (await fleet.probe("b", INVENTORY)).unavailable == reasons["b"]


async def test_losing_a_node_ends_the_call_under_way():
    async with serving(stub := Stub(holds=True)) as (fleet, _, _):
        probing = asyncio.create_task(fleet.probe("a", INVENTORY))
        await stub.started.wait()
        fleet.lose("a", "preempted")
        assert (await probing).unavailable == "preempted"


async def test_cancelling_a_call_stops_the_probe():
    async with serving(stub := Stub(holds=True)) as (fleet, _, _):
        probing = asyncio.create_task(fleet.probe("a", INVENTORY))
        await stub.started.wait()
        probing.cancel()
        assert (await stub.stops.get()).communicators is None


async def test_the_partners_of_an_absent_leader_are_not_started_nor_blamed():
    async with serving(stub := Stub()) as (fleet, _, _):
        reports = await fleet.collective(collective(["gone", "a"]))
    assert reports["gone"].unavailable
    assert reports["a"] == NodeReport()
    assert not stub.requests


async def test_an_open_fleet_keeps_its_agents_from_going_idle():
    async with serving(Stub(), keepalive_s=0.1) as (fleet, service, _):
        first = service.last_call
        while service.last_call == first:
            await asyncio.sleep(0.05)
        fleet.lose("a", "done with it")
        await service.until_idle(0.3)


async def test_many_agents_are_served_at_once():
    stub, names = Stub(), [f"node{number}" for number in range(200)]
    async with AsyncExitStack() as stack, HttpFleet() as fleet:
        for name in names:
            port = await stack.enter_async_context(AgentServer(stub, token_sha256(TOKEN)).listening(HOST, 0))
            fleet.add(name, AgentAddress(HOST, port, TOKEN))
        assert not await fleet.wait_ready()
        pairs = await asyncio.gather(*(fleet.collective(collective(names[n : n + 2])) for n in range(0, 200, 2)))
    assert sum(report.ok for pair in pairs for report in pair.values()) == len(stub.requests) == 200


async def test_a_collective_leaves_no_cycle_that_keeps_its_reports_in_memory():
    async with serving(Stub()) as (fleet, _, _):
        gc.disable()
        try:
            report = weakref.ref((await asyncio.create_task(fleet.collective(collective("a"))))["a"])
            await asyncio.sleep(0.01)  # the loop lets go of the task that woke us
            assert report() is None
        finally:
            gc.enable()
