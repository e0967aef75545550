"""A Prefect server, as a child that ends with its parent, even if that is killed.

This module imports no Prefect until the child is under way, so that the two load side by side.
"""

from __future__ import annotations

import gc
import os
import runpy
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Literal, NamedTuple

HOST = "127.0.0.1"
_STOP_SECONDS = 20


def end_with_parent() -> None:
    """In the child. The parent holds its standard input open, and writes nothing."""

    def watch() -> None:
        while os.read(sys.stdin.fileno(), 1):
            pass
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


class Server(NamedTuple):
    url: str
    process: subprocess.Popen[bytes]
    output: IO[bytes]
    password: str
    """As `user:password`."""


@contextmanager
def started(
    kind: Literal["temporary", "full"],
    port: int,
    environment: Mapping[str, str],
    password: str | None = None,
) -> Iterator[Server]:
    """In the parent: start a server without waiting for it to be ready, and end it afterwards.

    Every user of a machine can reach its loopback, so the server always has a password. Unless one
    is given, it is random.
    """
    password = password or f"lifestream:{secrets.token_urlsafe()}"
    with (
        tempfile.TemporaryFile() as output,
        subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, kind, str(port)],
            env={**environment, "PREFECT_SERVER_API_AUTH_STRING": password},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,  # Ctrl-C must not end it before the last request
        ) as process,
    ):
        try:
            yield Server(f"http://{HOST}:{port}", process, output, password)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            process.kill()


def free_port(wanted: int = 0) -> int:
    """`wanted`, or for 0 any free port. Raises `OSError` if it is taken."""
    with socket.create_server((HOST, wanted)) as probe:
        return int(probe.getsockname()[1])


def _serve_temporarily(port: int) -> None:
    """A server for one command. Prefect's own takes twice as long to start, and outlives a kill."""
    gc.disable()  # loading makes many objects and frees none
    os.environ |= {"PREFECT_UI_ENABLED": "0", "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "0"}
    from prefect.settings import get_current_settings

    if get_current_settings().api.url:  # a profile names a server, which the caller will use
        return
    import uvicorn
    from prefect.server.api.server import create_app

    app = create_app(ephemeral=True, final=True)
    gc.freeze()
    gc.enable()
    uvicorn.run(app, host=HOST, port=port, lifespan="on", log_level="error")


if __name__ == "__main__":
    end_with_parent()
    kind, port = sys.argv[1:]
    if kind == "temporary":
        _serve_temporarily(int(port))
    else:
        sys.argv[1:] = "server", "start", "--host", HOST, "--port", port
        runpy.run_module("prefect", run_name="__main__")
