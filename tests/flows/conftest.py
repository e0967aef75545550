import os
from contextlib import suppress

import httpx
import pytest

from tests.service.plant import hook, plant
from tests.services import Process, free_ports, program

__all__ = ["hook", "plant"]

PASSWORD = "admin:pa55word"
QUIET = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_UI_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL": "0.5",
    "OPENBLAS_NUM_THREADS": "1",
}


class Api:
    """Prefect's REST interface, so that nothing is read through the code under test."""

    def __init__(self, url, password=PASSWORD):
        self.url, self.password = url, password

    def post(self, path, **body):
        auth = tuple(self.password.split(":"))
        reply = httpx.post(f"{self.url}/{path}", json=body, auth=auth, timeout=60)
        return reply.raise_for_status().json()

    def ready(self):
        with suppress(httpx.HTTPError):
            return httpx.get(f"{self.url}/health").is_success

    def last_run(self):
        return self.post("flow_runs/filter", sort="START_TIME_DESC", limit=1)[0]

    def of_run(self, kind, run):
        return self.post(f"{kind}/filter", flow_runs={"id": {"any_": [run["id"]]}})

    def events(self, store):
        found = self.post("events/filter", filter={"event": {"prefix": ["lifestream."]}})["events"]
        return [event for event in found if event["payload"]["store"] == store]


@pytest.fixture
def api_at():
    return Api


@pytest.fixture
def unconfigured(tmp_path, monkeypatch):
    """The environment of someone who has never used Prefect, for commands in new processes."""
    for name in [name for name in os.environ if name.startswith("PREFECT_")]:
        monkeypatch.delenv(name)
    return QUIET | {"PREFECT_HOME": str(tmp_path / "prefect")}


@pytest.fixture(scope="session")
def prefect_server(tmp_path_factory):
    home, (port,) = tmp_path_factory.mktemp("prefect"), free_ports(1)
    api = Api(f"http://127.0.0.1:{port}/api")
    client = {"PREFECT_HOME": str(home), "PREFECT_API_URL": api.url}
    api.environment = QUIET | client | {"PREFECT_API_AUTH_STRING": PASSWORD}
    command = [program("prefect"), "server", "start", "--host", "127.0.0.1", "--port", port]
    env = api.environment | {"PREFECT_SERVER_API_AUTH_STRING": PASSWORD}
    with Process(command, home / "log", env) as process:
        process.until(api.ready, "the Prefect server")
        yield api
        from prefect.events.worker import EventsWorker
        from prefect.logging.handlers import APILogWorker

        APILogWorker.drain_all()
        EventsWorker.drain_all()


@pytest.fixture
def api(prefect_server, monkeypatch):
    """A real server with a password, configured for this process and its children."""
    for name, value in prefect_server.environment.items():
        monkeypatch.setenv(name, value)
    from prefect.settings import temporary_settings

    with temporary_settings({"api.url": prefect_server.url, "api.auth_string": PASSWORD}):
        yield prefect_server
