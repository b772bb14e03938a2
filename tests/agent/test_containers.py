"""Tasks that have an image. A script stands in for Podman, which CI machines often cannot run."""

import os
import pwd
import signal

import pytest

from gangd.agent.accounts import Account
from gangd.agent.containers import container_command
from gangd.agent.environment import Host
from tests.agent.clusters import Enrolled, open_folder, services_in
from tests.agent.test_machine import launch
from tests.support.processes import wait_until

PODMAN = """#!/bin/sh
echo "$(/usr/bin/id -un) $*" >>${0%/*}/calls
case $* in
*absent*) echo "Error: absent: image not known"; exit 125 ;;
*own-125*) echo "private output"; exit 125 ;;
run*endless*) exec /bin/sleep 100 ;;
run*) echo "token $TOKEN" ;;
esac
"""


@pytest.fixture(scope="module")
def cluster():
    with open_folder() as folder, services_in(folder) as services:
        cluster = Enrolled(services)
        cluster.bin = folder / "bin"
        cluster.bin.mkdir()
        cluster.bin.chmod(0o777)
        cluster.node = cluster.agent("n1", "--resources=gpu=0", env={"PATH": cluster.bin})
        cluster.admin.until_ready("n1")
        cluster.admin.submit("early", ["touch", f"{cluster.bin}/on-the-host"], image="example")
        cluster.before = cluster.admin.job("early")
        (cluster.bin / "podman").write_text(PODMAN)
        (cluster.bin / "podman").chmod(0o755)
        cluster.node.process.send_signal(signal.SIGHUP)
        yield cluster


def calls(cluster, job):
    return [x for x in (cluster.bin / "calls").read_text().splitlines() if f"gangd-{job}-" in x]


def test_an_image_waits_for_a_node_with_a_runtime_and_never_runs_on_the_host(cluster):
    assert (cluster.before.reason, cluster.before.running) == ("NeverFits", 0)
    assert cluster.admin.ended("early").phase == "Completed"
    assert "--entrypoint=touch" in calls(cluster, "early")[0]
    assert not (cluster.bin / "on-the-host").exists()


def test_the_runtime_runs_as_the_tasks_account_with_no_value_in_its_arguments(cluster, capfd):
    cluster.admin.submit("secret", [], image="example", env={"TOKEN": "hunter2"})
    cluster.admin.ended("secret")
    (call,) = calls(cluster, "secret")
    assert call.split()[0] == (pwd.getpwuid(os.geteuid()).pw_name if os.geteuid() else "nobody")
    assert "--env=TOKEN " in call
    assert "hunter2" not in call
    assert cluster.admin.output("secret", capfd) == "[0] token hunter2\n"


def test_the_runtimes_complaint_is_reported_but_never_the_tasks_own_output(cluster):
    details = []
    for image in ("absent", "own-125"):
        cluster.admin.submit(image, [], image=image)
        assert cluster.admin.ended(image).exit_code == 125
        details.append(cluster.admin.records(image, "task.finished")[0].get("detail"))
    assert details == ["Error: absent: image not known", None]


def test_a_stopped_tasks_container_is_removed(cluster):
    cluster.admin.submit("endless", [], image="example")
    wait_until(lambda: (cluster.bin / "calls").exists() and calls(cluster, "endless"), "the start")
    cluster.admin.send("job.cancelled", job="endless")
    cluster.admin.ended("endless")
    assert [call.split()[1] for call in calls(cluster, "endless")] == ["run", "kill", "rm"]


@pytest.mark.parametrize(
    ("runtime", "expected"),
    [
        ("podman", {"--device=nvidia.com/gpu=2", "--device=nvidia.com/gpu=3"}),
        ("docker", {'--gpus="device=2,3"', "--user=1001:100"}),
    ],
)
def test_a_container_gets_its_own_gpus_numbered_from_zero(runtime, expected):
    task = launch((2, 3), Host(), image="example")
    command, env = container_command(runtime, task, Account("a", 1001, 100, "/"), task.fixed, None)
    assert expected <= set(command)
    assert env["CUDA_VISIBLE_DEVICES"] == "0,1"


def test_a_jobs_own_session_bus_reaches_the_container_but_not_podman():
    given = {"DBUS_SESSION_BUS_ADDRESS": "unix:path=/run/user/1001/bus"}
    account = Account("a", 1001, 100, "/")
    command, env = container_command("podman", launch(image="example"), account, given, None)
    assert "--env=DBUS_SESSION_BUS_ADDRESS=unix:path=/run/user/1001/bus" in command
    assert env["DBUS_SESSION_BUS_ADDRESS"] == "unix:path=/dev/null"
