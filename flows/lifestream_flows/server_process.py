"""`prefect server start`, as a child that ends with its parent, even if that is killed."""

import os
import runpy
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, NamedTuple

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
    command: list[str], port: int, environment: Mapping[str, str], password: str | None = None
) -> Iterator[Server]:
    """In the parent: run a module with its arguments, and end it afterwards.

    Every user of a machine can reach its loopback, so the server always has a password. Unless one
    is given, it is random.
    """
    password = password or f"lifestream:{secrets.token_urlsafe()}"
    with (
        tempfile.TemporaryFile() as output,
        subprocess.Popen(
            [sys.executable, "-P", "-m", *command],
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


if __name__ == "__main__":
    end_with_parent()
    runpy.run_module("prefect", run_name="__main__")
