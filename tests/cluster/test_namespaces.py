"""Clusters over real network hosts, made of network namespaces. These need root and iproute2."""

import contextlib
import ctypes
import os
import shutil
import socket
import subprocess
import threading
from pathlib import Path

import pytest

import tfdist
from tests.cluster.running import assert_one_curve, next_line, start_toy
from tests.helpers import wait_until
from tests.toy import Config
from tfdist.cluster import firewall, network, spec


class Hosts(contextlib.ExitStack):
    """Namespaces on one bridge, which has a namespace of its own. Host i has the address 192.0.2.(i + 1)."""

    def __init__(self, count):
        super().__init__()
        self.names = [f"tfdist{os.getpid()}-{name}" for name in [*range(count), "switch"]]
        for name in self.names:
            if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", name], capture_output=True).returncode:
                self.close()
                pytest.skip("network namespaces need root and iproute2")
            self.callback(subprocess.run, ["ip", "netns", "delete", name], check=True)
        self.ip(-1, "link add bridge0 up type bridge")
        for i in range(count):
            self.ip(-1, f"link add port{i} up master bridge0 type veth peer name eth0 netns {self.names[i]}")
            for command in (f"address add 192.0.2.{i + 1}/24 dev eth0", "link set eth0 up", "link set lo up"):
                self.ip(i, command)

    def ip(self, host, command):
        subprocess.run(["ip", "-n", self.names[host], *command.split()], check=True)

    def prefix(self, host):
        return ["ip", "netns", "exec", self.names[host]]

    @contextlib.contextmanager
    def entered(self, host):
        """Puts this thread on that host for the block."""
        with Path("/proc/thread-self/ns/net").open() as home, Path("/run/netns", self.names[host]).open() as there:
            assert ctypes.CDLL(None).setns(there.fileno(), 0) == 0
            try:
                yield
            finally:
                assert ctypes.CDLL(None).setns(home.fileno(), 0) == 0

    def can_connect(self, host, address, port, patience=0.3):
        with self.entered(host), contextlib.suppress(OSError), socket.create_connection((address, port), patience):
            return True
        return False


@pytest.mark.slow
def test_five_hosts_train_and_survive_partitions(tmp_path):
    addresses = [f"192.0.2.{i + 1}:2222" for i in range(5)]
    flags = [f"--worker_hosts={','.join(addresses[:3])}", f"--ps_hosts={','.join(addresses[3:])}", "--units=6"]
    flags += ["--pause=0.05", "--recovery_secs=0.5", "--control=", "--chief_port=2223", "--allow_hosts=192.0.2.7"]
    with Hosts(7) as hosts:
        tasks = []
        for i, (job, index) in enumerate([("worker", 0), ("worker", 1), ("worker", 2), ("ps", 0), ("ps", 1)]):
            (folder := tmp_path / str(i)).mkdir()
            own = [f"--job_name={job}", f"--task_index={index}", f"--peer_timeout={100 if i else 8}"]
            tasks.append(hosts.enter_context(start_toy(folder, *flags, *own, namespace=hosts.names[i])))
        chief, folder = tasks[0], tmp_path / "0"
        next_line(folder, chief, lambda line: line["step"] > 10 and set(line["by"]) == {0, 1, 2})
        for address, port in [("192.0.2.1", 2222), ("192.0.2.1", 2223), ("192.0.2.4", 2222)]:
            assert [hosts.can_connect(host, address, port, 1) for host in (1, 5, 6)] == [True, False, True]

        hosts.ip(-1, "link set port1 down")
        next_line(folder, chief, lambda line: line["workers"] == 2 and set(line["by"]) == {0, 2})
        hosts.ip(-1, "link set port1 up")
        line = next_line(folder, chief, lambda line: set(line["by"]) == {0, 1, 2})

        hosts.ip(-1, "link set port4 down")
        wait_until(lambda: "ps 1 at 192.0.2.5:2222 has been silent" in chief.output, explain=lambda: chief.output)
        hosts.ip(-1, "link set port4 up")
        next_line(folder, chief, lambda now: now["chief"] != line["chief"] and now["step"] > line["step"])

        chief.popen.terminate()
        assert [task.wait() for task in tasks] == [0] * 5, chief.output
    assert_one_curve(folder / "run")
    assert not [path for i in range(1, 5) for path in (tmp_path / str(i)).iterdir() if path.name != "log.txt"]


@pytest.mark.slow
def test_open_ports_are_still_closed_to_other_hosts(tmp_path):
    flags = ["--num_workers=1", "--pause=0.05", "--open_ports"]
    with Hosts(2) as hosts, start_toy(tmp_path, *flags, namespace=hosts.names[0]) as process:
        next_line(tmp_path, process)
        sockets = subprocess.check_output([*hosts.prefix(0), "ss", "-Hltn"], text=True)
        ports = [int(line.split()[3].rsplit(":")[-1]) for line in sockets.splitlines()]
        assert len(ports) == 3  # The ps, the worker and the coordinator.
        assert [hosts.can_connect(0, "127.0.0.1", port) for port in ports] == [True] * 3
        assert [hosts.can_connect(1, "192.0.2.1", port) for port in ports] == [False] * 3

        with hosts.entered(0):  # The refusals mean something only if an ordinary server can be reached.
            hosts.enter_context(socket.create_server(("", 2222)))
        assert hosts.can_connect(1, "192.0.2.1", 2222)


@pytest.fixture
def hosts(monkeypatch):
    """Four, with this thread on the first."""
    monkeypatch.setattr(firewall, "REFRESH_SECONDS", 0.05)
    with Hosts(4) as hosts, hosts.entered(0):
        yield hosts


def stand_in(hosts, admitted):
    """The stand-in for a chief on the first host. It is fenced as any task is."""
    chief = network.Task("chief", 0, "192.0.2.1", 2222)
    fenced = hosts.enter_context(contextlib.closing(firewall.Firewall(chief, [chief.host, *admitted])))
    hosts.enter_context(network.standing_in(chief, fenced.around()))


def who_can_connect(hosts, address="192.0.2.1"):
    return [host for host in range(4) if hosts.can_connect(host, address, 2222)]


def test_a_fence_admits_its_own_host_and_the_listed_addresses_of_both_versions(hosts):
    for i in range(4):
        hosts.ip(i, f"address add 2001:db8:{i // 3}::{i + 1}/32 dev eth0 nodad")
    many = [f"198.18.{i // 100}.{2 * (i % 100)}" for i in range(500)]
    stand_in(hosts, ["192.0.2.2/31", "2001:db8::2", "2001:db8:1::/48", *many])
    assert who_can_connect(hosts) == [0, 1, 2]
    assert who_can_connect(hosts, "2001:db8::1") == [0, 1, 3]


def test_a_fence_follows_a_name_that_comes_late_moves_and_goes(hosts, monkeypatch):
    answer, look_up = socket.gaierror(socket.EAI_NONAME, "unknown"), socket.getaddrinfo

    def name_server(host, *arguments, **keywords):
        if host == "pod" and isinstance(answer, Exception):
            raise answer
        return look_up(answer if host == "pod" else host, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", name_server)
    stand_in(hosts, ["pod"])
    busy, gone = socket.gaierror(socket.EAI_AGAIN, "busy"), answer
    for answer, admitted in [(gone, [0]), ("192.0.2.2", [0, 1]), ("192.0.2.3", [0, 2]), (busy, [0, 2]), (gone, [0])]:  # noqa: B007
        wait_until(lambda admitted=admitted: who_can_connect(hosts) == admitted, 20)


def test_no_stranger_gets_in_before_the_fence_has_found_the_server(hosts, monkeypatch):
    has_knocked, find = threading.Event(), firewall._listeners
    monkeypatch.setattr(firewall, "_listeners", lambda port: has_knocked.wait() and find(port))
    fenced = hosts.enter_context(
        contextlib.closing(firewall.Firewall(network.Task("ps", 0, "192.0.2.1", 2222), ["192.0.2.2"]))
    )
    for i in range(2):
        hosts.ip(2 * i, f"address add 2001:db8::{i + 1}/64 dev eth0 nodad")
    with fenced.around():
        hosts.enter_context(
            socket.create_server(("", 2222), family=socket.AF_INET6, dualstack_ipv6=True, reuse_port=True)
        )
        early = [hosts.can_connect(2, address, 2222, 0.05) for address in ("192.0.2.1", "2001:db8::1") * 8]
        has_knocked.set()
    assert not any(early) and who_can_connect(hosts) == [0, 1]


def test_a_host_that_sends_from_an_unlisted_address_names_the_remedy(hosts, monkeypatch):
    monkeypatch.setattr(firewall.log, "warning", (said := []).append)
    hosts.ip(0, "address add 198.51.100.1/24 dev eth0")
    stand_in(hosts, ["192.0.2.2", "198.51.100.2"])
    wait_until(lambda: said, 20)
    assert "reaches 198.51.100.2 from 198.51.100.1" in said[0] and "--allow_hosts=198.51.100.1" in said[0]


@pytest.mark.parametrize("text", ["10.0.0.0/33", "10.0.0", "node:2222"])
def test_a_guest_that_is_no_host_is_refused(text):
    with pytest.raises(tfdist.UserError, match="--allow_hosts"):
        spec.resolve(Config.of(open_ports=True, allow_hosts=("node", text)))
