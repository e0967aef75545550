"""The Prefect server that the flows report to."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import httpx
from prefect import get_client
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import get_current_settings, temporary_settings

from lifestream_flows.server_process import HOST, Server, free_port, started
from lifestream_storage.errors import InputError, StoreError
from lifestream_storage.messages import decodable

_START_SECONDS = 300


def require_server() -> None:
    """Fail in one sentence unless the server answers and lets us in."""
    url = get_current_settings().api.url
    where = f"the Prefect server at {httpx.URL(url).copy_with(userinfo=b'')}" if url else ""
    try:
        with get_client(sync_client=True) as client:
            client.read_flows(limit=1)  # unlike the health check, it needs the password
    except httpx.HTTPStatusError as error:
        code = error.response.status_code
        remedy = (
            "Set PREFECT_API_AUTH_STRING to its user:password, or PREFECT_API_KEY."
            if code in (401, 403)
            else "Check PREFECT_API_URL, which usually ends in /api."
        )
        raise StoreError(f"Status {code} from {where or 'Prefect'}. {remedy}") from None
    except (httpx.HTTPError, RuntimeError) as error:
        raise StoreError(
            f"Cannot reach {where}: {error}. Start it, or unset PREFECT_API_URL."
        ) from None


@contextmanager
def real_server(port: int) -> Iterator[tuple[str, Path | None]]:
    """The configured server, or else one of our own on loopback.

    Gives the URL of its pages and, if its password is random, the file that holds that.
    Prefect's temporary server would not do: it never fires a schedule.
    """
    settings = get_current_settings()
    if settings.api.url:
        require_server()
        yield str(httpx.URL(settings.ui_url or settings.api.url).copy_with(userinfo=b"")), None
        return
    port = _free(port)
    url = f"http://{HOST}:{port}"
    given = settings.api.auth_string or settings.server.api.auth_string
    defaults = {
        # By default it would obey any page that is open in a browser on this machine.
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": f"{url},http://localhost:{port}",
        # Also delete what deleted runs leave behind. Others' runs in the database stay.
        "PREFECT_SERVER_SERVICES_DB_VACUUM_ENABLED": "events,orphans",
    }
    variables = defaults | os.environ | {"PREFECT_API_URL": f"{url}/api"}
    with (
        started("full", port, variables, given.get_secret_value() if given else None) as server,
        reporting_to(server),
        nullcontext() if given else _written(settings.home, port, server.password) as file,
    ):
        yield url, file


@contextmanager
def reporting_to(server: Server) -> Iterator[None]:
    """Use a server of ours once it is ready, and leave nothing unsent to it."""
    _await(server)
    url = f"{server.url}/api"
    with (
        environment({"PREFECT_API_URL": url, "PREFECT_API_AUTH_STRING": server.password}),
        temporary_settings({"api.url": url, "api.auth_string": server.password}),
    ):
        try:
            yield
        finally:
            APILogWorker.drain_all()
            EventsWorker.drain_all()


@contextmanager
def _written(folder: Path, port: int, password: str) -> Iterator[Path]:
    """A file that holds the password meanwhile, and that only its owner can read."""
    path = folder / f"lifestream-{port}.password"
    path.unlink(missing_ok=True)  # a killed process may have left one
    path.touch(0o600, exist_ok=False)
    try:
        path.write_text(f"{password}\n")
        yield path
    finally:
        path.unlink(missing_ok=True)


@contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
    """Set these variables meanwhile, since flow runs in other processes get no other settings."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _free(port: int) -> int:
    try:
        return free_port(port)
    except OSError as error:
        raise InputError(
            f"Cannot start a Prefect server on port {port}: {os.strerror(error.errno or 0)}. If "
            f"one runs there, set PREFECT_API_URL=http://{HOST}:{port}/api. Otherwise change the "
            "port in [prefect]."
        ) from None


def _await(server: Server) -> None:
    url, process, output, _ = server
    deadline = time.monotonic() + _START_SECONDS
    with httpx.Client(trust_env=False) as client:
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.HTTPError):
                if client.get(f"{url}/api/health").is_success:
                    return
            time.sleep(0.05)
    output.seek(0)
    said = " ".join(decodable(output.read()).strip().splitlines()[-3:])
    raise StoreError(
        "The Prefect server did not start. If its database is from another version, set "
        f"PREFECT_HOME to a new folder. Its last words: {said or 'none'}"
    )
