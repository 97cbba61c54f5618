"""A local cluster cannot be reached by the machine's other processes, and can itself reach all that they can."""

import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

import tfdist
from tests.cluster import prying
from tests.cluster.running import assert_saved_all, next_line, start_toy
from tests.helpers import ROOT, Process, metrics
from tests.toy import Config, Toy
from tfdist.cluster import spec
from tfdist.process import private_network

needs_namespaces = pytest.mark.skipif(not private_network.is_available(), reason="this system forbids namespaces")
USER, GROUP, OTHER_GROUP = 54321, 54322, 54323


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0), backlog=64) as server:
        yield server.getsockname()[1]


@pytest.fixture(scope="module")
def as_a_user():
    """The start of a command line that runs Python without privileges. Root's own may lie in a private folder."""
    if os.getuid() or not shutil.which("setpriv"):
        pytest.skip("becoming another user needs root and setpriv")
    with tempfile.TemporaryDirectory() as name:
        home, library = Path(name), Path(sysconfig.get_path("stdlib"))
        home.chmod(0o755)
        unused = shutil.ignore_patterns("test", "site-packages", "config-*", "idlelib", "*.opt-?.pyc")
        shutil.copytree(library, home / "lib" / library.name, ignore=unused)
        for shared in library.parent.glob("libpython*.so*"):
            shutil.copy(shared, home / "lib")
        (home / "bin").mkdir()
        python = shutil.copy(Path(sys.executable).resolve(), home / "bin")
        variables = [f"LD_LIBRARY_PATH={home}/lib", f"PYTHONPATH={ROOT}:{sysconfig.get_path('purelib')}", "HOME=."]
        user = ["setpriv", f"--reuid={USER}", f"--regid={GROUP}", f"--groups={OTHER_GROUP}", "env", *variables]
        if subprocess.run([*user, "unshare", "-Un", python, "-c", "import psutil, tests"], check=False).returncode:
            pytest.skip("another user cannot read the packages, or make namespaces")
        yield [*user, python]


def pry(python, folder, port, start, **options):
    with Process([*python, prying.__file__, port, start], folder / "log", cwd=folder, **options) as process:
        assert process.wait() == 0, process.output
    assert all((folder / who).exists() for who in ("worker", "hook", "op", "evaluation")), process.output
    return process.output


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_user_without_privileges_gets_a_private_network_and_keeps_all_else(as_a_user, port, start):
    with tempfile.TemporaryDirectory() as name:
        os.chown(folder := Path(name), USER, GROUP)
        for file, owners, mode in [("of_a_group", (0, OTHER_GROUP), 0o040), ("read_only", (USER, GROUP), 0o444)]:
            (folder / file).write_text("readable")
            (folder / file).chmod(mode)
            os.chown(folder / file, *owners)
        assert "ANSWERS REFUSED\n" in pry(as_a_user, folder, port, start)
        assert (folder / "read_only").read_text() == "readable"
        written = [folder / "worker", folder / "hook", *(folder / "run").iterdir()]
        assert {(path.stat().st_uid, path.stat().st_gid) for path in written} == {(USER, GROUP)}


@needs_namespaces
@pytest.mark.slow
@pytest.mark.parametrize(("start", "answer"), [("fork", "REFUSED"), ("open", "PRESENT")])
def test_only_open_ports_can_be_reached_from_the_machines_loopback(tmp_path, port, start, answer):
    (tmp_path / "of_a_group").write_text("readable")
    assert f"ANSWERS {answer}\n" in pry([sys.executable], tmp_path, port, start, fork=True)


@pytest.mark.slow
def test_where_namespaces_are_forbidden_one_process_trains_and_says_why(as_a_user):
    """The limit is set in a user namespace of the test's own, and binds only what runs in that."""
    forbid = 'echo 0 > /proc/sys/user/max_net_namespaces && exec "$@"'
    with tempfile.TemporaryDirectory() as name:
        os.chown(folder := Path(name), USER, GROUP)
        argv = [*as_a_user[:-1], "unshare", "-Ur", "sh", "-c", forbid, "sh", as_a_user[-1], "-m", "tests.toy"]
        with Process([*argv, "--num_workers=3", "--steps=1", "--run_dir=run"], folder / "log", cwd=folder) as process:
            assert process.wait() == 0, process.output
        assert "Training in one process" in process.output and "does not allow namespaces" in process.output
        (line,) = metrics(folder / "run")
    assert line["workers"] == 3 and set(line["pids"]) == {line["chief"]}


def test_without_linux_the_workers_are_threads_unless_the_ports_may_be_open(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(private_network, "sys", type("MacOS", (), {"platform": "darwin"}))
    config = Config.of(run_dir=str(tmp_path), ps_hosts="localhost:1", worker_hosts="localhost:2,localhost:3", steps=1)
    assert spec.resolve(config) is None and len(spec.resolve(config.replace(open_ports=True)).workers) == 2
    tfdist.train(Toy, config)
    assert "only Linux has network namespaces). --open_ports" in capsys.readouterr().err
    assert [(line["workers"], line["chief"]) for line in metrics(tmp_path)] == [(2, os.getpid())]


@needs_namespaces
@pytest.mark.slow
def test_given_hosts_are_private_too_and_the_run_saves_if_its_network_is_killed(tmp_path, port):
    hosts = [f"--ps_hosts=localhost:{port}", "--worker_hosts=localhost:2222"]  # The machine's own has that port taken.
    with start_toy(tmp_path, *hosts, "--pause=0.02") as process:
        next_line(tmp_path, process)
        (keeper,) = (child for child in process.children() if child.cmdline()[-1].endswith("keeper.py"))
        keeper.kill()
        assert process.wait() == 1
    assert "keeps the cluster's network was killed" in process.output
    assert_saved_all(tmp_path / "run")
