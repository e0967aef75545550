"""The memory budget: how many tasks run at once, and how much each may hold."""

from __future__ import annotations

from dataclasses import dataclass

from rich import filesize

from lifestream_storage.errors import InputError
from lifestream_storage.messages import Message, Option

MB = 10**6
BASELINE = 220 * MB
"""The interpreter and its libraries."""
USUAL_SHARE = 240 * MB
"""What a task aims for when no budget is given. More makes nothing faster."""


def parse_size(size: int | str) -> int:
    """Bytes, from a number of them or from text such as "1.5GB" or "800 MiB"."""
    from dask.utils import parse_bytes

    try:
        return parse_bytes(size)
    except (ValueError, OverflowError):
        raise InputError(
            Message(Option("memory"), f" takes a size such as 800MB or 4GB, not {size!r}.")
        ) from None


@dataclass(frozen=True)
class Share:
    """How one process is divided."""

    tasks: int
    each: int
    """The bytes that each task may hold."""


@dataclass(frozen=True)
class Budget:
    """The memory of one process, and the most tasks that it runs at once."""

    memory: int
    threads: int
    given: bool = False
    """Whether the user set it. Otherwise it is all that the process could have."""

    def share(self, least: int, beside: int = 0) -> Share:
        """Room for tasks that need `least` bytes each, while the process holds `beside` too."""
        room = self.memory - BASELINE - beside
        if least > room:
            limit = Message(Option("memory"), " allows") if self.given else "a process can have"
            total = filesize.decimal(BASELINE + beside + least)
            needs = f"This step needs about {total} in one process, and "
            remedy = f" {filesize.decimal(self.memory)}. Allow more, or use fewer features."
            raise InputError(Message(needs, limit, remedy))
        tasks = min(self.threads, room // max(least, 1))
        return Share(
            tasks, room // tasks if self.given else max(least, min(room // tasks, USUAL_SHARE))
        )
