"""Clusters over real network hosts, made of network namespaces. These need root and iproute2."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys

import psutil
import pytest

from tests.cluster.running import assert_one_curve, next_line, start_toy
from tests.helpers import ROOT, wait_until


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

    def can_connect(self, host, address, port):
        code = f"import socket; s = socket.socket(); s.settimeout(3); print(s.connect_ex(({address!r}, {port})))"
        return int(subprocess.check_output([*self.prefix(host), sys.executable, "-S", "-c", code])) == 0


@pytest.mark.slow
def test_five_hosts_train_and_survive_partitions(tmp_path):
    addresses = [f"192.0.2.{i + 1}:2222" for i in range(5)]
    flags = [f"--worker_hosts={','.join(addresses[:3])}", f"--ps_hosts={','.join(addresses[3:])}", "--units=6"]
    flags += ["--pause=0.05", "--recovery_secs=0.5", "--control="]
    with Hosts(5) as hosts:
        tasks = []
        for i, (job, index) in enumerate([("worker", 0), ("worker", 1), ("worker", 2), ("ps", 0), ("ps", 1)]):
            (folder := tmp_path / str(i)).mkdir()
            own = [f"--job_name={job}", f"--task_index={index}", f"--peer_timeout={100 if i else 8}"]
            tasks.append(hosts.enter_context(start_toy(folder, *flags, *own, namespace=hosts.names[i])))
        chief, folder = tasks[0], tmp_path / "0"
        next_line(folder, chief, lambda line: line["step"] > 10 and set(line["by"]) == {0, 1, 2})
        assert "whoever can reach port 2222 (ps 0) can run code" in tasks[3].output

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
def test_a_loopback_cluster_refuses_other_hosts(tmp_path):
    flags = ["--num_workers=1", "--pause=0.05"]
    with Hosts(2) as hosts, start_toy(tmp_path, *flags, namespace=hosts.names[0]) as process:
        next_line(tmp_path, process)
        sockets = subprocess.check_output([*hosts.prefix(0), "ss", "-Hltn"], text=True)
        ports = [int(line.split()[3].rsplit(":")[-1]) for line in sockets.splitlines()]
        assert len(ports) == 3  # The ps, the worker and the coordinator.
        assert [hosts.can_connect(0, "127.0.0.1", port) for port in ports] == [True] * 3
        assert [hosts.can_connect(1, "192.0.2.1", port) for port in ports] == [False] * 3
        assert "Warning" not in process.output

        # The refusals mean something only if an ordinary server can be reached.
        code = "import socket, time; s = socket.create_server(('', 2222)); time.sleep(100)"
        server = psutil.Popen([*hosts.prefix(0), sys.executable, "-S", "-c", code])
        hosts.callback(server.kill)
        assert wait_until(lambda: hosts.can_connect(1, "192.0.2.1", 2222), 20)


def test_the_manuals_firewall_lets_only_the_clusters_hosts_in():
    if not shutil.which("nft"):
        pytest.skip("the rules need nftables")
    rules = re.findall(r"^nft .*", (ROOT / "docs" / "clusters.md").read_text(), re.MULTILINE)
    listen = "import socket, sys; server = socket.create_server(('', 2222)); print(flush=True); sys.stdin.read()"
    with Hosts(3) as hosts:
        command = [*hosts.prefix(0), sys.executable, "-S", "-c", listen]
        server = hosts.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        server.stdout.readline()
        assert hosts.can_connect(2, "192.0.2.1", 2222)
        for rule in rules:
            subprocess.run([*hosts.prefix(0), *shlex.split(rule.replace("10.0.0.0/29", "192.0.2.2/32"))], check=True)
        assert [hosts.can_connect(host, "192.0.2.1", 2222) for host in range(3)] == [True, True, False]
