"""Clusters that cannot do the work say so at once, in a sentence."""

import os
import shlex
import shutil
import site
import sys
import threading
import time
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import pytest

from lifestream import Store
from lifestream.compute import cluster
from lifestream.compute import connecting as clusters
from lifestream.compute.runner import Compute
from lifestream_storage.errors import InputError, StoreError
from tests.cluster.job import upload
from tests.services import Dask, free_ports, until


@pytest.fixture
def dask(tmp_path):
    with Dask(tmp_path) as dask:
        dask.scheduler.says("Scheduler at")
        yield dask


@pytest.fixture
def ingest(cli, inputs, tmp_path):
    def run(scheduler, store=tmp_path / "store", source=inputs / "new.parquet"):
        return cli("ingest", store, source, "--state-column", "site", "--scheduler", scheduler)

    return run


def python_without_lifestream(folder):
    """The environment of a `python -S` that has every other package."""
    folder.mkdir()
    for package in Path(site.getsitepackages()[0]).iterdir():
        if "lifestream" not in package.name:
            (folder / package.name).symlink_to(package)
    return {"PYTHONPATH": str(folder)}


def test_a_worker_without_the_package_or_with_another_version(dask, ingest, tmp_path):
    env = python_without_lifestream(tmp_path / "packages")
    dask.workers(1, within=[sys.executable, "-S"], env=env)
    ran = ingest(dask.address)
    assert ran.code == 2
    assert "worker at tcp://127.0.0.1" in ran.err
    assert f"lacks lifestream. Install version {version('lifestream')}" in ran.err

    (installed := tmp_path / "packages" / "lifestream-0.0.1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: lifestream\nVersion: 0.0.1\n")
    assert "has lifestream 0.0.1" in ingest(dask.address).err
    assert not (tmp_path / "store").exists()


def test_a_scheduler_without_the_package(tmp_path, ingest):
    env = python_without_lifestream(tmp_path / "packages")
    with Dask(tmp_path, within=[sys.executable, "-S"], env=env) as dask:
        dask.workers(1)
        assert "scheduler lacks lifestream" in ingest(dask.address).err


def test_a_worker_that_sees_other_files(dask, ingest, cli, inputs, tmp_path, monkeypatch, s3):
    # /proc/self/cwd is one path that leads each process to a folder of its own.
    here = "/proc/self/cwd"
    dask.workers(1, env={"AWS_SECRET_ACCESS_KEY": "another"})
    ours = tmp_path / "client"
    ours.mkdir()
    monkeypatch.chdir(ours)
    (ours / "in.parquet").write_bytes((inputs / "new.parquet").read_bytes())

    ran = ingest(dask.address, source=f"{here}/in.parquet")
    assert (ran.code, f"cannot see {here}/in.parquet" in ran.err) == (2, True)

    # The worker even has a faithful copy of this store.
    Store(ours / "copy").ingest(inputs / "old*.parquet", state_column="site")
    shutil.copytree(ours / "copy", tmp_path / "copy")
    ran = cli("fit", f"{here}/copy", "--scheduler", dask.address)
    assert (ran.code, f"cannot see the store at {here}/copy" in ran.err) == (2, True)
    assert sorted(os.listdir(ours / "copy")) == sorted(os.listdir(tmp_path / "copy"))  # noqa: PTH208

    Store(tmp_path / "copy").fit()
    (ours / "out").mkdir()
    transform = "transform", tmp_path / "copy", inputs / "new.parquet"
    ran = cli(*transform, "-o", f"{here}/out/x.npy", "--scheduler", dask.address)
    assert (ran.code, f"cannot see {here}/out." in ran.err) == (2, True)

    ran = ingest(dask.address, store=(url := s3.url()), source=f"{upload(s3, inputs)}/new.parquet")
    assert ran.code == 2
    assert "SignatureDoesNotMatch" in ran.err
    assert "same AWS_* variables" in ran.err
    assert s3.list(url) == []


def test_no_scheduler(ingest, monkeypatch):
    monkeypatch.setattr(clusters, "_CONNECT_SECONDS", 0.3)
    ran = ingest(f"127.0.0.1:{free_ports(1)[0]}")
    assert ran.code == 1
    assert "Cannot reach a Dask scheduler at tcp://127.0.0.1" in ran.err


def test_workers_that_never_come_join_unfit_or_leave_and_then_a_lost_scheduler(
    dask, ingest, tmp_path, monkeypatch, caplog
):
    config = tmp_path / "cluster.toml"
    config.write_text(f'[compute]\nscheduler = "{dask.address}"\nwait_seconds = 0.2\n')
    ran = ingest(config)
    assert (ran.code, "has had no worker for 0.2 s" in ran.err) == (1, True)

    def stuck_until(event):
        """Run a task that never ends, and `event` once it has begun."""
        begun = tmp_path / f"begun-{time.monotonic()}"
        command = f"touch {shlex.quote(str(begun))}; sleep 600"
        threading.Thread(target=lambda: (until(begun.exists, "the task"), event())).start()
        with closing(Compute(dask.address)) as compute:
            compute.map(os.system, [command])

    (worker,) = dask.workers(1)
    monkeypatch.setattr(cluster, "REPLACEMENT_SECONDS", 0.5)
    with pytest.raises(StoreError, match=r"has had no worker for 0\.5 s"):
        stuck_until(worker.kill)

    dask.workers(1, "--nthreads=2")
    unfit = {"within": [sys.executable, "-S"], "env": python_without_lifestream(tmp_path / "p")}
    late = []
    with pytest.raises(InputError, match="lacks lifestream"):
        stuck_until(lambda: late.extend(dask.workers(1, **unfit)))
    until(lambda: late, "the late worker")[0].kill()

    with pytest.raises(StoreError, match="Lost the connection to the Dask scheduler"):
        stuck_until(dask.scheduler.kill)
    assert not [record for record in caplog.records if record.exc_info]
