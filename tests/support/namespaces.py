"""Simulates hosts with anonymous network namespaces, which have no route out."""

import contextlib
import ctypes
import os
import shutil
import subprocess
from pathlib import Path

import pytest

_CLONE_NEWNET = 0x40000000
# torch's TCPStore does reverse look-ups of its sockets' addresses, in their IPv6 form.
_HOSTS = "127.0.0.1 localhost\n10.0.0.1 a\n10.0.0.2 b\n::ffff:10.0.0.1 a6\n::ffff:10.0.0.2 b6\n"


class Namespace:
    """One host: a network namespace with its own mounts and host name."""

    def __init__(self, name):
        for tool in ("ip", "unshare", "nsenter", "mount"):
            if not shutil.which(tool):
                pytest.skip(f"network namespaces need `{tool}`")
        self.name = name
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "--uts", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        self.pid = self._holder.pid
        if not self._holder.stdout.readline():
            pytest.skip(f"cannot make a network namespace: {self._holder.communicate()[1]}")
        self.enter = f"nsenter --target {self.pid} --net --mount --uts"
        self.run(f"ip link set lo up && echo {name} > /proc/sys/kernel/hostname")

    def run(self, script):
        subprocess.run([*self.enter.split(), "sh", "-ec", script], check=True)

    def has_process(self, pid):
        return os.readlink(f"/proc/{pid}/ns/net") == os.readlink(f"/proc/{self.pid}/ns/net")

    def received_bytes(self):
        lines = Path(f"/proc/{self.pid}/net/dev").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if "eth0:" in line)

    def count_no_route_errors(self):
        """Count the kernel's failed route look-ups, including those that sent no packet."""
        names, values = Path(f"/proc/{self.pid}/net/snmp").read_text().splitlines()[:2]
        counts = dict(zip(names.split(), values.split(), strict=True))
        with contextlib.suppress(FileNotFoundError):
            lines = Path(f"/proc/{self.pid}/net/snmp6").read_text().splitlines()
            counts |= dict(line.split() for line in lines)
        return int(counts["OutNoRoutes"]) + int(counts.get("Ip6OutNoRoutes", 0))

    @contextlib.contextmanager
    def use_network(self):
        """Move this thread, and any thread or process that it starts, onto this host's network."""
        setns = ctypes.CDLL(None).setns
        with (
            open("/proc/thread-self/ns/net") as original,
            open(f"/proc/{self.pid}/ns/net") as target,
        ):
            assert setns(target.fileno(), _CLONE_NEWNET) == 0
            try:
                yield self
            finally:
                assert setns(original.fileno(), _CLONE_NEWNET) == 0

    def close(self):
        self._holder.communicate()


@contextlib.contextmanager
def two_hosts(folder):
    """Yield hosts `a` and `b`, joined by a veth. Each has a home that the other cannot see.

    `folder/bin/enter HOST COMMAND` is their remote shell. The caller is on a's network.
    """
    with contextlib.closing(Namespace("a")) as a, contextlib.closing(Namespace("b")) as b:
        try:
            a.run(f"ip link add eth0 type veth peer name eth0 netns {b.pid}")
        except subprocess.CalledProcessError:
            pytest.skip("this kernel cannot make a veth")
        (folder / "hosts").write_text(_HOSTS)
        cases = ""
        for number, (host, other) in enumerate([(a, b), (b, a)]):
            host.home = folder / host.name
            host.home.mkdir(exist_ok=True)
            (folder / other.name).mkdir(exist_ok=True)
            host.run(
                f"ip address add 10.0.0.{number + 1}/24 dev eth0; ip link set eth0 up;"
                f"mount --bind {folder}/hosts /etc/hosts; mount -t tmpfs none {folder}/{other.name}"
            )
            cases += f'{host.name}) HOME={host.home} exec {host.enter} sh -c "$2";;\n'
        write_program(folder, "enter", f"case $1 in\n{cases}esac")
        with a.use_network():
            yield a, b


def write_program(folder, name, script):
    (folder / "bin").mkdir(exist_ok=True)
    (folder / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / "bin" / name).chmod(0o755)
