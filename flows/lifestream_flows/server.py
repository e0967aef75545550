"""The Prefect server that the flows report to."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import httpx
from prefect import get_client
from prefect.settings import get_current_settings, temporary_settings

from lifestream_storage.errors import InputError, StoreError
from lifestream_storage.messages import decodable

_HOST = "127.0.0.1"
_START_SECONDS, _STOP_SECONDS = 300, 20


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
        if not url:
            raise StoreError(
                f"Prefect's temporary server did not start: {error} If its database is from "
                "another version, set PREFECT_HOME to a new folder."
            ) from None
        raise StoreError(
            f"Cannot reach {where}: {error}. Start it, or unset PREFECT_API_URL."
        ) from None


@contextmanager
def real_server(port: int) -> Iterator[str]:
    """The configured server, or else one of our own on loopback. Gives the URL of its pages.

    Prefect's temporary server would not do: it never fires a schedule.
    """
    settings = get_current_settings()
    if settings.api.url:
        require_server()
        yield str(httpx.URL(settings.ui_url or settings.api.url).copy_with(userinfo=b""))
        return
    port = _free(port)
    url = f"http://{_HOST}:{port}"
    ours = {"PREFECT_API_URL": f"{url}/api"}
    client: dict[Any, Any] = {"api.url": f"{url}/api"}
    if secret := settings.api.auth_string or settings.server.api.auth_string:
        names = ("PREFECT_API_AUTH_STRING", "PREFECT_SERVER_API_AUTH_STRING")
        ours |= dict.fromkeys(names, secret.get_secret_value())
        client["api.auth_string"] = secret
    # By default it would obey any page that is open in a browser on this machine.
    origins = {"PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": f"{url},http://localhost:{port}"}
    command = [sys.executable, "-P", "-m", "lifestream_flows.server_process", "server", "start"]
    with (
        tempfile.TemporaryFile() as output,
        subprocess.Popen(
            [*command, "--host", _HOST, "--port", str(port)],
            env=origins | os.environ | ours,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,  # Ctrl-C must not end it before the schedule is paused
        ) as process,
    ):
        try:
            _await(process, url, output)
            with environment(ours), temporary_settings(client):
                yield url
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            process.kill()


@contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
    """For the processes of flow runs, in which the environment overrides Prefect's settings."""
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
        with socket.create_server((_HOST, port)) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise InputError(
            f"Cannot start a Prefect server on port {port}: {os.strerror(error.errno or 0)}. If "
            f"one runs there, set PREFECT_API_URL=http://{_HOST}:{port}/api. Otherwise change the "
            "port in [prefect]."
        ) from None


def _await(process: subprocess.Popen[bytes], url: str, output: IO[bytes]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    with httpx.Client(trust_env=False) as client:
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.HTTPError):
                if client.get(f"{url}/api/health").is_success:
                    return
            time.sleep(0.2)
    output.seek(0)
    said = " ".join(decodable(output.read()).strip().splitlines()[-3:])
    raise StoreError(f"The Prefect server did not start. Its last words: {said or 'none'}")
