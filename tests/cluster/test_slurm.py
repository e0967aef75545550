"""`[compute.slurm]` and the batch script, on a real SLURM of two nodes."""

import os
import re
import sys
from pathlib import Path

import psutil
import pytest

from tests.cluster.job import run_job
from tests.cluster.network import Network, runner
from tests.conftest import Ran
from tests.services import Process, program, until

pytestmark = pytest.mark.infrastructure

RECIPES = Path(__file__).parents[2] / "deploy/slurm"
SETTINGS = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
NodeName=DEFAULT CPUs=4 RealMemory=16000
NodeName=node[1-2] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[7001-7002]
PartitionName=main Nodes=ALL Default=YES State=UP
PartitionName=closed Nodes=ALL State=DOWN
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """Runs a command on the login node. SLURM binds every interface, so it gets its own network."""
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    env = {
        "SLURM_CONF": str(folder / "slurm.conf"),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "HOME": str(folder),
    }
    with Network() as network:
        named = ["unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "sh"]
        within = [*network.host("login"), *named]

        def start(name, *arguments):
            command = [*within, program(name), *arguments]
            return network.enter_context(Process(command, folder / f"{name}.log", env))

        files = [f"--{n}-file={folder}/munge.{n}" for n in ("key", "pid", "seed")]
        munge = start(
            "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files
        )
        munge.until((folder / "munge.socket").exists, "its socket")
        controller = start("slurmctld", "-D")
        for node in ("node1", "node2"):
            start("slurmd", "-D", "-N", node)
        run = runner(within, env, folder)
        controller.until(lambda: run("sinfo", "-hNo%T", "-pmain").out == "idle\n" * 2, "the nodes")
        run.folder = folder
        yield run
        run("scancel", "--user=root")
        until(lambda: not run("squeue", "-h").out, "the jobs to end")


def assert_nothing_is_left(slurm):
    until(lambda: not slurm("squeue", "-h").out, "the jobs to end")
    ours = {"SLURM_CONF": str(slurm.folder / "slurm.conf")}.items()

    def dask_processes():
        found = (process.info for process in psutil.process_iter(["environ", "cmdline"]))
        return [
            p
            for p in found
            if ours <= (p["environ"] or {}).items() and "--no-dashboard" in p["cmdline"]
        ]

    until(lambda: not dask_processes(), "Dask to end")
    assert not [*slurm.folder.rglob("dask.key"), *slurm.folder.glob(".lifestream-*")]


def test_the_job_from_a_login_node(slurm, cli, inputs, tmp_path):
    local = run_job(cli, tmp_path / "local", inputs, tmp_path / "local.npy")
    options = "--scheduler", RECIPES / "cluster.toml"

    def command(*arguments):
        ran = slurm(program("lifestream"), *arguments)
        assert "Traceback" not in ran.err
        return ran

    run_job(command, tmp_path / "store", inputs, tmp_path / "out.npy", *options).assert_equals(
        local
    )
    assert_nothing_is_left(slurm)
    assert set(slurm("squeue", "-h", "--states=all", "-o%N").out.split()) >= {"node1", "node2"}


def test_every_port_is_on_loopback_or_demands_a_certificate(slurm, tmp_path):
    (config := tmp_path / "cluster.toml").write_text(
        (RECIPES / "cluster.toml").read_text() + 'interface = "eth0"\n'
    )
    script = """
import psutil, sys
from lifestream.compute.config import describe
from lifestream.compute.connecting import connected
with connected(describe(sys.argv[1])) as client:
    workers = client.scheduler_info()["workers"]
    print(client.scheduler.address, *workers, *(w["nanny"] for w in workers.values()))
    ours = [c for c in psutil.net_connections() if c.status == "LISTEN" and c.pid]
    ours = [c for c in ours if "slurm" not in psutil.Process(c.pid).name()]
    print(*(f"tls://{c.laddr.ip}:{c.laddr.port}" for c in ours if c.laddr.ip != "127.0.0.1"))
"""
    ran = slurm(sys.executable, "-c", script, config)
    assert ran.code == 0, ran.err
    encrypted, listening = (set(line.split()) for line in ran.out.splitlines())
    assert listening == encrypted
    assert len(encrypted) == 5


@pytest.mark.parametrize(
    ("before", "after", "code", "message"),
    [
        ("", 'partition = "none"', 2, "SLURM refused the job.*[Ii]nvalid partition"),
        ("", 'interface = "ib9"', 2, "ib9"),
        ("", 'setup = ["echo no such module >&2", "exit 1"]', 1, "ended before.*no such module"),
        ("[compute]\nwait_seconds = 5", 'partition = "closed"', 1, r"PENDING \(PartitionDown\)"),
    ],
    ids=["refused", "no interface", "failing", "pending"],
)
def test_jobs_that_give_no_worker(slurm, inputs, tmp_path, before, after, code, message):
    example = (RECIPES / "cluster.toml").read_text()
    (config := tmp_path / "cluster.toml").write_text(f"{before}\n{example}{after}")
    ingest = "ingest", tmp_path / "store", inputs, "--state-column", "site"
    ran = slurm(program("lifestream"), *ingest, "--scheduler", config)
    assert ran.code == code, ran.err
    assert re.search(message, ran.err), ran.err
    assert "Traceback" not in ran.err
    assert_nothing_is_left(slurm)


def test_the_batch_script(slurm, cli, inputs, tmp_path):
    def submit(*arguments):
        if "--scheduler" not in arguments:
            return cli(*arguments)
        out, err = tmp_path / "job.out", tmp_path / "job.err"
        own = [word for word in arguments if word != "--scheduler"]
        ran = slurm("sbatch", "--wait", "-o", out, "-e", err, RECIPES / "lifestream.sbatch", *own)
        return Ran(ran.code, out.read_text(), ran.err + err.read_text())

    local = run_job(cli, tmp_path / "local", inputs, tmp_path / "local.npy")
    # The script gives this option itself, so here it only marks the commands to be submitted.
    batch = run_job(submit, tmp_path / "store", inputs, tmp_path / "out.npy", "--scheduler")
    batch.assert_equals(local)
    assert_nothing_is_left(slurm)
    log = next(slurm.folder.glob("lifestream-*-dask.log")).read_text()
    assert log.count("Register worker addr: tls://") == 2
