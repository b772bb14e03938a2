"""The baseline for the daemon: bare aiomqtt and aiosqlite, deciding nothing.

It stores each event, replies, and publishes two messages a job. Run it with a port and a file.
"""

import asyncio
import json
import math
import socket
import sys

import aiomqtt
import aiosqlite
import uvloop

_IN_FLIGHT = 20


async def relay(port, path):
    no_delay = [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)]
    client = aiomqtt.Client("127.0.0.1", int(port), socket_options=no_delay, timeout=math.inf)
    client.pending_calls_threshold = 2 * _IN_FLIGHT

    async def publish(messages):
        for topic, payload, retain in messages:
            await client.publish(f"gangd/{topic}", json.dumps(payload), qos=1, retain=retain)

    async with client, aiosqlite.connect(path) as log:
        await log.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE events (body)"
        )
        await client.subscribe("gangd/in/+", qos=1)
        await publish([("status", {"online": True}, True)])
        async for message in client.messages:
            events = json.loads(message.payload)
            await log.executemany(
                "INSERT INTO events VALUES (?)", [[json.dumps(e)] for e in events]
            )
            await log.commit()
            out = [("reply/admin", [{"id": event["id"], "seq": 1} for event in events], False)]
            for event in events:
                if event["type"] == "job.submitted":
                    out.append((f"out/bind/{event['name']}", event, False))
                    out.append((f"out/condition/{event['name']}", event, True))
            await asyncio.gather(*(publish(shared) for shared in [iter(out)] * _IN_FLIGHT))


if __name__ == "__main__":
    uvloop.run(relay(*sys.argv[1:]))
