"""Test hosts in network namespaces, joined by a bridge that is itself inside one."""

import ctypes
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.processes import program

HEAD_ADDRESS = "10.77.0.1"


class Host:
    """The namespace has no name, and lasts only as long as a process is in it."""

    def __init__(self, stack):
        script = f"{program('ip')} link set lo up; echo ready; exec cat"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = [program("unshare"), "--net", "sh", "-c", script]
        self._holder = stack.enter_context(subprocess.Popen(command, **pipes))
        assert self._holder.stdout.readline() == b"ready\n"
        self.pid = self._holder.pid
        self.within = (program("nsenter"), f"--net=/proc/{self.pid}/ns/net")

    def ip(self, *commands):
        batch = [*self.within, program("ip"), "-batch", "-"]
        subprocess.run(batch, input="\n".join(commands) + "\n", text=True, check=True)


def _can_make_namespaces():
    probe = [shutil.which("unshare") or "false", "--net", "true"]
    return not subprocess.run(probe, capture_output=True, check=False).returncode


@contextmanager
def network(names):
    """Yields the head, which has the bridge, and the other hosts by name."""
    if not _can_make_namespaces():
        pytest.skip("making network namespaces needs root")
    with ExitStack() as stack:
        head, hosts = Host(stack), {name: Host(stack) for name in names}
        head.ip(
            "link add lan type bridge", f"addr add {HEAD_ADDRESS}/24 dev lan", "link set lan up"
        )
        for number, (name, host) in enumerate(hosts.items(), 2):
            host.address = f"10.77.0.{number}"
            head.ip(
                f"link add {name} type veth peer name eth0 netns {host.pid}",
                f"link set {name} master lan up",
            )
            host.ip(f"addr add {host.address}/24 dev eth0", "link set eth0 up")
        yield head, hosts


@contextmanager
def inside(host):
    """Sockets and processes that this thread makes meanwhile belong to the host."""
    setns = ctypes.CDLL(None).setns
    with open("/proc/thread-self/ns/net") as home, open(f"/proc/{host.pid}/ns/net") as there:
        assert setns(there.fileno(), 0) == 0
        try:
            yield
        finally:
            assert setns(home.fileno(), 0) == 0
