"""The manual's Slurm script on a real Slurm of two nodes, which are network namespaces.

It takes minutes, and needs root, iproute2 and Debian's slurmctld, slurmd, slurm-client and munge:

    TFDIST_TEST_SLURM=1 pytest -m slow tests/cluster/test_slurm.py
"""

import contextlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.test_namespaces import Hosts
from tests.helpers import ROOT, Process, events, metrics, wait_until
from tfdist import load_checkpoint

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.environ.get("TFDIST_TEST_SLURM"), reason="takes minutes: set TFDIST_TEST_SLURM=1"),
]

NODES = ["node9", "node10"]  # Not in the order of the alphabet.
CONFIG = """
ClusterName=tfdist
SlurmctldHost=node9
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SchedulerParameters=sched_interval=2,batch_sched_delay=0
ReturnToService=2
NodeName=node[9-10] CPUs=2 RealMemory=8000
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm(contextlib.ExitStack):
    """A controller and two nodes. All their files, ports and host names are their own."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # None is used, and none is mounted to detect.
        (folder / "hosts").write_text("127.0.0.1 localhost\n192.0.2.1 node9\n192.0.2.2 node10\n")
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.env = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": path, "PYTHONPATH": str(ROOT)}

    def start(self):
        self.hosts = self.enter_context(Hosts(len(NODES)))
        files = [f"--{name}-file={self.folder}/munge.{name}" for name in ("key", "pid", "seed")]
        self.daemon(0, "munged", "--foreground", "--force", f"--socket={self.folder}/munge.socket", *files)
        wait_until((self.folder / "munge.socket").exists)
        self.daemon(0, "slurmctld", "-D")
        for node, name in enumerate(NODES):
            self.daemon(node, "slurmd", "-D", "-N", name)
        wait_until(lambda: self.run("sinfo", "--noheader", "--format=%D %T") == "2 idle")

    def on(self, node, *argv):
        setup = f"hostname {NODES[node]} && mount --bind {shlex.quote(str(self.folder))}/hosts /etc/hosts"
        return [
            *self.hosts.prefix(node),
            "unshare",
            "--uts",
            "--mount",
            "sh",
            "-c",
            f'{setup} && exec "$@"',
            "-",
            *argv,
        ]

    def daemon(self, node, *argv):
        self.enter_context(Process(self.on(node, *argv), self.folder / f"{argv[0]}{node}.log", self.env))

    def run(self, *argv):
        return subprocess.check_output(self.on(0, *argv), env=os.environ | self.env, cwd=self.folder, text=True).strip()

    def submit(self, *argv):
        options = ["--parsable", "--ntasks-per-node=2", "--output=%j.out"]
        job = self.run("sbatch", *options, ROOT / "docs" / "examples" / "slurm.sh", *argv)
        self.callback(self.wait, job)
        self.callback(subprocess.run, self.on(0, "scancel", "--quiet", job), env=os.environ | self.env)
        return job

    def facts(self, job):
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", job)))

    def output(self, job):
        path = self.folder / f"{job}.out"
        return path.read_text() if path.exists() else ""

    def wait(self, job):
        """Its final state, exit status and number of requeues."""
        wait_until(lambda: not self.run("squeue", "--noheader", f"--jobs={job}"), 600, lambda: self.output(job))
        return tuple(self.facts(job)[key] for key in ("JobState", "ExitCode", "Restarts"))


def test_a_job_goes_on_after_a_warning_and_a_preemption_and_its_status_is_true(tmp_path):
    run_dir = tmp_path / "run"
    flags = ["ppo", "--env_name=CartPole-v1", f"--run_dir={run_dir}"]
    with Slurm(tmp_path) as slurm:
        slurm.start()

        def wait_for_training(job, launches):
            def has_launched():
                return slurm.output(job).count("worker 2 computes on") == launches

            wait_until(has_launched, 600, lambda: slurm.output(job))
            before = len(metrics(run_dir))
            wait_until(lambda: len(metrics(run_dir)) > before, 600, lambda: slurm.output(job))

        job = slurm.submit(*flags, "--total_steps=100000000")
        wait_for_training(job, 1)
        slurm.run("scancel", "--signal=TERM", job)  # What --signal sends before the time limit.
        wait_for_training(job, 2)
        slurm.run("scontrol", "requeue", job)  # What a preemption does.
        wait_for_training(job, 3)
        slurm.run("scancel", job)
        assert slurm.wait(job)[::2] == ("CANCELLED", "2"), slurm.output(job)
        saved = load_checkpoint(run_dir).step
        assert saved == metrics(run_dir)[-1]["step"]
        assert "Exited with exit code 143" in slurm.output(job)
        assert slurm.output(job).count("Starting from fresh weights") == 1

        job = slurm.submit(*flags, f"--total_steps={saved + 1}")
        assert slurm.wait(job) == ("COMPLETED", "0:0", "0"), slurm.output(job)
        steps = [point.step for point in events(run_dir).Scalars("loss/value")]
        assert steps == sorted(set(steps)) and steps[-1] > saved

        job = slurm.submit("ppo", "--no_such_flag")
        assert slurm.wait(job) == ("FAILED", "2:0", "0"), slurm.output(job)
