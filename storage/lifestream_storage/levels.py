"""How a row of numbers holds a category: as a code that depends only on the level's name.

So files that are read apart, in any order, agree on every code without consulting one another.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

Levels: TypeAlias = Mapping[int, Sequence[str]]
"""For each categorical column, by position, the names of all the levels that it may hold."""


def level_codes(names: Iterable[str]) -> NDArray[np.float32]:
    """30 bits of each name's hash, as a finite float32 that any wider float also holds exactly."""
    hashes = [xxh3_64_intdigest(name.encode()) & 0x9FFFFFFF | 0x20000000 for name in names]
    return np.array(hashes, np.uint32).view(np.float32)
