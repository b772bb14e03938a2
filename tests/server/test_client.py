"""The Python client, and the examples of docs/client.md."""

import asyncio
import re
import sys
from pathlib import Path

import pytest

from gangd.mqtt.client import Client
from gangd.mqtt.link import LoginRefusedError
from gangd_schemas.errors import RefusedError
from gangd_schemas.queries import NodesRead
from gangd_schemas.views import NodeView
from tests.server.virtual import in_virtual_time
from tests.server.wire import Wire, job, node, serve
from tests.support.processes import PATIENCE_S, free_port

DOCS = Path(__file__).parents[2] / "docs"


def test_the_documented_client_and_executor_run_jobs_across_a_broker_restart(services):
    broker = services.tuned_mosquitto()
    serve(services, broker.url)
    (program,) = re.findall(r"```python\n(.*?)```", (DOCS / "client.md").read_text(), re.DOTALL)
    executor = services.start(sys.executable, DOCS / "executor.py", broker.port)
    user = services.start(sys.executable, "-c", program, broker.url)
    assert user.process.wait(PATIENCE_S) == 0
    assert user.output == "[('main-0', 'outside'), ('main-1', 'outside')]\n"
    broker.kill()
    broker.start()
    asyncio.run(submit(broker.url, job("second")))
    with Wire(broker.port) as wire:
        wire.expect("out/condition/second", phase="Completed")
        wire.expect("out/condition/train", phase="Completed")
    ran = ["running train main-0", "running train main-1", "running second main-0"]
    assert executor.output.splitlines() == ran


async def submit(url, event):
    async with Client(url, timeout_s=PATIENCE_S) as client:
        return await client.send(event)


async def test_a_refused_login_is_reported_rather_than_retried(services):
    broker = services.mosquitto("allow_anonymous false")
    with pytest.raises(LoginRefusedError, match="refuses the login ann"):
        await submit(broker.url.replace("//", "//ann:wrong@"), job("a"))


async def test_a_daemon_passes_over_a_broker_that_is_down(services):
    broker = services.tuned_mosquitto()
    serve(services, f"mqtt://127.0.0.1:{free_port()},{broker.url}")
    assert (await submit(broker.url, job("a"))).seq


@in_virtual_time
async def test_a_long_list_goes_in_order_and_a_listing_comes_back_whole(cluster):
    names = [f"n{n:04}" for n in range(1_200)]
    replies = await cluster.admin.send_all(
        [node(n, labels={"a": "x" * 250, "b": "y" * 250}) for n in names]
    )
    assert [reply.seq for reply in replies] == [r["seq"] for r in cluster.logged("node.joined")]
    assert [row.name for row in await cluster.admin.listing(NodesRead, NodeView)] == names


@in_virtual_time
async def test_send_raises_a_refusal_and_waits_out_one_that_says_retry(cluster):
    with pytest.raises(RefusedError, match="unknown job") as refusal:
        await cluster.admin.ungate("nowhere", "g")
    assert refusal.value.code == "unknown"
    cluster.disk.is_full = True
    sending = asyncio.ensure_future(cluster.admin.send(job("a")))
    await asyncio.sleep(30)
    assert not sending.done()
    cluster.disk.is_full = False
    assert (await sending).seq == cluster.logged("job.submitted")[0]["seq"]
