"""A shard's identity: hashes of its values, whatever the file's name, format or batching."""

from __future__ import annotations

from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128

from lifestream_storage.batch import Batch, Labels


class Identity:
    """`content` covers what was measured, and `tags` what was said about it."""

    def __init__(self) -> None:
        self._parts = {
            part: xxh3_128() for part in ("features", "time", "sequence", "state", "target")
        }

    def add(self, batch: Batch) -> None:
        for part, digest in self._parts.items():
            if (column := getattr(batch, part)) is not None:
                digest.update(
                    np.ascontiguousarray(_numbers(column)).reshape(-1).view(np.uint8).data
                )

    @property
    def content(self) -> str:
        return self._joined("features", "time", "sequence")

    @property
    def tags(self) -> str:
        return self._joined("state", "target")

    def _joined(self, *parts: str) -> str:
        return xxh3_128(b"".join(self._parts[part].digest() for part in parts)).hexdigest()


def _numbers(column: Any) -> Any:
    if not isinstance(column, Labels):
        return column
    hashes = [xxh3_64_intdigest(name.encode(errors="surrogateescape")) for name in column.names]
    return np.array(hashes, np.uint64)[column.codes]
