"""Temporary folders for rows, which do not outlive a killed process."""

from __future__ import annotations

import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_ABANDONED_SECONDS = 3600

# Its input ends when its parent dies, however that happens. Until then it keeps the folder fresh.
_JANITOR = """
import os, shutil, sys, threading
parent = threading.Thread(target=sys.stdin.buffer.read)
parent.start()
while parent.join(60) or parent.is_alive():
    os.utime(sys.argv[1])
shutil.rmtree(sys.argv[1], ignore_errors=True)
"""


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Make a private, hidden folder in `parent`, or in the system's temporary folder.

    If this process is killed, a small second one deletes the folder. If both die, as in a power
    cut, the next use of `parent` does, once the folder has lain untouched for an hour.
    """
    remove_abandoned(parent)
    with tempfile.TemporaryDirectory(".tmp", ".lifestream-", parent) as folder:
        command = [sys.executable, "-I", "-S", "-c", _JANITOR, folder]
        quiet = subprocess.DEVNULL
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
        ) as janitor:
            try:
                yield Path(folder)
            finally:
                shutil.rmtree(folder, ignore_errors=True)
                janitor.kill()


def remove_abandoned(parent: Path | None = None) -> None:
    """Delete the scratch folders in `parent` that no live process keeps fresh."""
    for folder in Path(parent or tempfile.gettempdir()).glob(".lifestream-????????.tmp"):
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(folder)
