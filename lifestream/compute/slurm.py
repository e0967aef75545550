"""Workers as SLURM jobs, with the scheduler in this process."""

from __future__ import annotations

import logging
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from distributed import Client, Security
from distributed.deploy.spec import ProcessInterface

from lifestream.compute.budget import parse_size
from lifestream.compute.config import Slurm, Tls
from lifestream_storage.errors import InputError, StoreError
from lifestream_storage.messages import decodable

_QUEUE_POLL_SECONDS = 15
"""`squeue` loads a controller that everyone shares."""
_STRAGGLER_SECONDS = 10

logger = logging.getLogger(__name__)


@contextmanager
def slurm_client(slurm: Slurm, tls: Tls | None, wait: float) -> Iterator[Client]:
    """Submit the jobs, and give a client once one of them has connected.

    A login node has other users, so all traffic is mutual TLS, and there is no dashboard.
    """
    security = tls.security() if tls else None
    _require_plain([slurm.folder, *([tls.ca_file, tls.cert, tls.key] if tls else [])])
    try:
        from dask_jobqueue import SLURMCluster
    except ImportError:
        raise InputError(
            "[compute.slurm] needs dask-jobqueue. Install it with `pip install dask-jobqueue`."
        ) from None
    if not shutil.which("sbatch"):
        raise InputError("[compute.slurm] needs `sbatch`. Run this on a login node.")
    slurm.folder.mkdir(parents=True, exist_ok=True)
    # Only its owner can enter such a folder, which is what protects the keys.
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=slurm.folder))
    with ExitStack() as stack:
        security = security or stack.enter_context(_new_keys(folder))
        try:
            cluster = stack.enter_context(SLURMCluster(**_options(slurm, security, folder)))
        except (RuntimeError, ValueError) as error:
            raise InputError(f"Cannot start a scheduler on this host: {error}") from None
        jobs = _submit(cluster, slurm.jobs)
        client = stack.enter_context(Client(cluster, set_as_default=False))
        _await_jobs(client, jobs, wait, folder)
        yield client
    shutil.rmtree(folder, ignore_errors=True)  # after a failure, the logs stay


def _require_plain(paths: list[Path]) -> None:
    """dask-jobqueue puts these into the job's script unquoted."""
    for path in paths:
        if not re.fullmatch(r"[\w@+=:,./-]+", str(path)):
            raise InputError(
                f"[compute.slurm] needs a path without spaces or shell symbols: {path}"
            )


@contextmanager
def _new_keys(folder: Path) -> Iterator[Security]:
    made, cert, key = Security.temporary(), folder / "dask.crt", folder / "dask.key"
    try:
        cert.write_text(made.tls_worker_cert)
        key.write_text(made.tls_worker_key)
        yield Tls(ca_file=cert, cert=cert, key=key).security()
    finally:
        cert.unlink(missing_ok=True)
        key.unlink(missing_ok=True)


def _options(slurm: Slurm, security: Security, folder: Path) -> dict[str, Any]:
    place = {"interface": slurm.interface} if slurm.interface else {"host": socket.gethostname()}
    return {
        "job_cls": _job_class(),
        "job_name": "lifestream",
        "cores": slurm.cores,
        "processes": 1,
        "memory": parse_size(slurm.memory),
        "walltime": slurm.walltime,
        "queue": slurm.partition,
        "account": slurm.account,
        "interface": slurm.interface,
        "job_extra_directives": list(slurm.directives),
        "job_script_prologue": list(slurm.setup),
        "python": shlex.quote(sys.executable),
        "log_directory": str(folder),
        "security": security,
        "worker_extra_args": ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
        "scheduler_options": {"dashboard": False, "dashboard_address": "127.0.0.1:0", **place},
    }


def _job_class() -> Any:
    from dask_jobqueue.slurm import SLURMJob

    class Job(SLURMJob):
        refusal = ""

        async def start(self) -> None:
            try:
                await super().start()
            except RuntimeError as error:  # raised, it would leave a cluster that cannot close
                self.refusal = " ".join(str(error).rpartition("stderr:")[2].split()) or str(error)
                await ProcessInterface.start(self)

        async def close(self) -> None:
            await super().close()
            await ProcessInterface.close(self)  # Dask asserts the status that this sets

    return Job


def _submit(cluster: Any, jobs: int) -> list[str]:
    """Submit so many jobs, and return their numbers."""

    async def scaled() -> None:
        cluster.scale(jobs=jobs)
        await cluster

    cluster.sync(scaled)
    for job in cluster.workers.values():
        if job.refusal:
            raise InputError(f"SLURM refused the job in [compute.slurm]: {job.refusal}")
    return [job.job_id for job in cluster.workers.values()]


def _await_jobs(client: Client, jobs: list[str], wait: float, folder: Path) -> None:
    deadline, told = time.monotonic() + wait, False
    while True:
        with suppress(TimeoutError):
            client.wait_for_workers(1, timeout=min(wait, _QUEUE_POLL_SECONDS))
            break
        queued = _queued(jobs)
        if not queued:
            raise StoreError(
                f"The SLURM jobs ended before a worker connected. {_last_words(folder)}"
            )
        if time.monotonic() >= deadline:
            raise StoreError(
                f"No worker connected within {wait:g} s, and the SLURM jobs were {queued}. Raise "
                f"wait_seconds or, if they ran, set `interface` and read the logs in {folder}."
            )
        if not told:
            logger.warning("Waiting for SLURM: the jobs are %s.", queued)
            told = True
    # Work is divided among the workers that there are, so let those that are starting join.
    with suppress(TimeoutError):
        client.wait_for_workers(len(jobs), timeout=_STRAGGLER_SECONDS)


def _queued(jobs: list[str]) -> str:
    """The states of the jobs that have not ended, with their reasons."""
    command = ["squeue", "--noheader", "--format=%T (%r)", f"--jobs={','.join(jobs)}"]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    if answer.returncode and "Invalid job id" not in answer.stderr:
        return "in an unknown state"  # a busy controller says nothing about the jobs
    return ", ".join(sorted(set(answer.stdout.splitlines()))).replace(" (None)", "")


def _last_words(folder: Path) -> str:
    for log in sorted(folder.glob("*.err")):
        if lines := decodable(log.read_bytes()).strip().splitlines():
            return f"{log} ends: {lines[-1]}"
    return f"They logged nothing in {folder}, which every node must be able to write to."
