"""An outside executor that uses only paho-mqtt. Run it as `python executor.py PORT [PASSWORD]`."""

import json
import queue
import sys
import threading
import uuid
from contextlib import suppress

import paho.mqtt.client as mqtt

NODE = "outside"
SENDER = f"node-{NODE}"
replies, news = queue.Queue(), threading.Event()


def on_message(_, __, message):
    if message.topic.startswith("gangd/reply/"):
        for reply in json.loads(message.payload):
            replies.put(reply)
    else:
        news.set()


def send(message):
    """Repeats the message, under one id, until its reply is final."""
    message["id"] = uuid.uuid4().hex
    while True:
        client.publish(f"gangd/in/{SENDER}", json.dumps(message), qos=1)
        with suppress(queue.Empty):
            while True:
                reply = replies.get(timeout=1)
                if reply["id"] == message["id"] and not reply.get("error", {}).get("retry"):
                    return reply


def run(job, task):
    """The real work goes here."""
    print("running", job, task, flush=True)
    return 0


client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
if sys.argv[2:]:
    client.username_pw_set(SENDER, sys.argv[2])
client.on_connect = lambda *_: client.subscribe([(f"gangd/reply/{SENDER}", 1), ("gangd/out/#", 1)])
client.on_message = on_message
client.connect("127.0.0.1", int(sys.argv[1]))
client.loop_start()

# Leaving first has the daemon requeue whatever an earlier run of this program left unfinished.
send({"type": "node.left", "name": NODE})
after = send({"type": "node.joined", "name": NODE, "resources": {"cpu": 4}})["seq"]
epoch = None
while True:
    # `out` only wakes this loop. The records come from the log, so none is missed or repeated.
    news.clear()
    page = send({"type": "decisions.read", "after": after, "epoch": epoch})
    if "error" in page:
        sys.exit(page["error"]["message"])
    for record in page["result"]:
        after, epoch = record["seq"], record["epoch"]
        for bind in record.get("binds", []):
            if bind["node"] == NODE:
                which = {"job": record["job"], "task": bind["task"], "bind": after, "epoch": epoch}
                exit_code = run(record["job"], bind["task"])
                send({"type": "task.finished", "exit_code": exit_code, **which})
    if not page["result"]:
        news.wait(10)
