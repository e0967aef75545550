"""The memory budget: how many tasks run at once, and how much each may hold."""

from __future__ import annotations

import re
from dataclasses import dataclass

from lifestream_storage.errors import InputError

MB = 10**6
BASELINE = 220 * MB
"""The interpreter and its libraries."""
USUAL_SHARE = 300 * MB
"""What a task aims for when no budget is given. More makes nothing faster."""

_UNITS = {"k": 1, "m": 2, "g": 3, "t": 4}


def parse_size(size: int | str) -> int:
    """Bytes, from a number of them or from text such as "1.5GB" or "800 MiB"."""
    match = re.fullmatch(r"(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if not match:
        raise InputError(f"--memory takes a size such as 800MB or 4GB, not {size!r}.")
    number, unit, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** _UNITS.get(unit, 0))


def show_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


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
            limit = "--memory allows" if self.given else "a process can have"
            raise InputError(
                f"This step needs about {show_size(BASELINE + beside + least)} in one process, and "
                f"{limit} {show_size(self.memory)}. Allow more, or use fewer features."
            )
        tasks = min(self.threads, room // max(least, 1))
        return Share(
            tasks, room // tasks if self.given else max(least, min(room // tasks, USUAL_SHARE))
        )
