"""The Compose stack's own commands and settings, run as processes where there is no Docker.

All services share one network namespace, so their names become 127.0.0.1, and the paths in their
containers become folders of this test. PostgreSQL is this machine's.
"""

import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests.cluster.job import write_inputs
from tests.cluster.network import Network, copy, runner
from tests.deploy.conftest import ROOT
from tests.services import Process, until

pytestmark = pytest.mark.infrastructure

SCHEDULER = "tls://127.0.0.1:8786"


class Stack:
    def __init__(self, network, compose, deploy, folder):
        self._network, self._services, self.folder = network, compose["services"], folder
        self._within = network.host("stack")
        self._paths = {
            "/etc/dask-tls": deploy / "secrets",
            "/etc/lifestream": folder,
            "/opt/lifestream": deploy,
            "=/data": f"={folder}",
            "/home/lifestream": folder,
        }
        (folder / "lifestream.toml").write_text(
            self._local((deploy / "lifestream.toml").read_text())
        )

    def env(self, name):
        image = re.findall(r"(\w+)=(\S+)", (ROOT / "deploy/Dockerfile").read_text())
        own = dict(image) | self._services[name]["environment"]
        return {key: self._local(value) for key, value in own.items()} | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": str(self.folder),
            "PREFECT_HOME": str(self.folder / name),
            "OPENBLAS_NUM_THREADS": "1",
        }

    def command(self, name):
        service = self._services[name]
        return list(map(self._local, (service.get("entrypoint") or []) + service["command"]))

    def shell(self, name):
        """As `docker compose exec NAME`."""
        return runner(self._within, self.env(name), self.folder)

    def start(self, name, command=None):
        command = [*self._within, *(command or self.command(name))]
        process = Process(command, self.folder / f"{name}.log", self.env(name))
        self._network.enter_context(process)
        if check := self._services[name].get("healthcheck"):
            kind, *test = check["test"]
            test = ["sh", "-c", *test] if kind == "CMD-SHELL" else test
            process.until(lambda: self.shell(name)(*test).code == 0, f"{name} to be healthy")
        return process

    def start_postgres(self):
        programs = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
        if programs is None:
            pytest.skip("PostgreSQL is not installed")
        folder = Path(self._network.enter_context(tempfile.TemporaryDirectory()))
        shutil.chown(folder, "nobody")
        script = (
            f'PATH={programs} && cd {folder} && echo "$POSTGRES_PASSWORD" > password && '
            'initdb -A scram-sha-256 -U "$POSTGRES_USER" --pwfile password data && '
            'echo "create database $POSTGRES_USER" | postgres --single -D data postgres '
            f"&& exec postgres -D data -k {folder}"
        )
        self.start("postgres", ["setpriv", "--reuid=nobody", "sh", "-c", script])

    def _local(self, text):
        for inside, here in self._paths.items():
            text = text.replace(inside, str(here))
        names = "|".join(self._services)
        return re.sub(rf"(?<=[/@])({names})(?=:\d)|^dask-scheduler$", "127.0.0.1", text)


def test_the_deployments_are_run_by_a_real_worker(compose, deploy, cli, tmp_path):
    inputs = write_inputs(tmp_path / "inputs")
    cli("ingest", tmp_path / "local", inputs / "old*.parquet", "--state-column", "site")
    expected = cli("fit", tmp_path / "local", "--json").json["eigenvalues"]

    with Network() as network:
        stack = Stack(network, compose, deploy, tmp_path)
        stack.start("s3")
        stack.start_postgres()
        stack.start("prefect-server")
        stack.start("dask-scheduler").says("Scheduler at")
        for _ in range(compose["services"]["dask-worker"]["scale"]):
            stack.start("dask-worker").says("Registered to")
        shell = stack.shell("prefect-worker")
        for file in inputs.glob("old*"):
            copy(shell, file, f"s3://lifestream/inbox/{file.name}")

        def api(path, body, password=True):
            script = (
                "import httpx, json, os, sys; e = os.environ; _, path, body, password = sys.argv\n"
                "auth = tuple(e['PREFECT_API_AUTH_STRING'].split(':')) if password else None\n"
                "url = e['PREFECT_API_URL'] + path\n"
                "print(httpx.post(url, json=json.loads(body), auth=auth, timeout=60).text)"
            )
            return shell("python", "-c", script, path, json.dumps(body), password or "").json

        for _ in range(2):  # applying them again changes nothing
            applied = stack.shell("deployments")(*stack.command("deployments"))
            assert applied.code == 0, applied.out + applied.err
        assert "Unauthorized" in str(api("/deployments/filter", {}, password=False))
        deployments = api("/deployments/filter", {})
        assert [len(one["schedules"]) for one in deployments if one["name"] == "inbox"] == [1]
        assert [one["work_pool_name"] for one in deployments] == ["lifestream"] * 4

        worker = stack.start("prefect-worker")

        def by_hand(flow, **parameters):
            parameters |= {"store": "s3://lifestream/own", "compute": {"scheduler": SCHEDULER}}
            options = "--watch", "--params", json.dumps(parameters)
            ran = shell("prefect", "deployment", "run", f"lifestream-{flow}/by-hand", *options)
            assert ran.code == 0, ran.out + ran.err + worker.output[-3000:]

        def model_of(store):
            script = (
                "import json, lifestream, sys\n"
                "print(json.dumps(lifestream.Store(sys.argv[1]).model().to_dict()))"
            )
            return shell("python", "-c", script, store).json

        by_hand("run", files=["s3://lifestream/inbox"], ingest={"state_column": "site"})
        by_hand("check")
        by_hand("fit")
        assert model_of("s3://lifestream/own")["number"] == 2

        def scheduled_runs_that_ended():
            runs = api("/flow_runs/filter", {})
            return [run for run in runs if run["auto_scheduled"] and run["end_time"]]

        runs = until(scheduled_runs_that_ended, "the schedule", seconds=600, pause=5)
        assert {run["state_type"] for run in runs} == {"COMPLETED"}, worker.output[-3000:]
        store = "s3://lifestream/store"
        np.testing.assert_allclose(model_of(store)["eigenvalues"], expected, rtol=1e-10)

        recorded = json.dumps([api(f"/{what}/filter", {}) for what in ("flow_runs", "logs")])
        recorded += json.dumps(deployments) + "".join(
            (tmp_path / f"{name}.log").read_text() for name in ("prefect-worker", "dask-worker")
        )
        assert store in recorded
        for name in ("AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID", "PREFECT_API_AUTH_STRING"):
            assert stack.env("prefect-worker")[name] not in recorded
