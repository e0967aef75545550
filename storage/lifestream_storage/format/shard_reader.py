"""Reading a shard's rows: all of them in the input's order, or those of some states."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lifestream_storage.batch import BESIDE, Batch, Labels
from lifestream_storage.format.chunks import CHUNK_BYTES, StoredArray
from lifestream_storage.format.folder import Folder
from lifestream_storage.format.grouping import InInputOrder, Pieces, in_input_order
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shards import SCANNED_ROWS, Shard
from lifestream_storage.levels import Levels


class ShardReader:
    """One reader serves one thread.

    Rows come in the input's order. With `any_order` they are numbered and given as they are
    stored, which for a grouped shard keeps only the order within each state, and lets `batches`
    skip the rows of most other states.
    """

    def __init__(self, repository: Repository, shard: Shard, *, any_order: bool = False) -> None:
        self.shard = shard
        self._rows = repository.folder(shard.folders["rows"])
        roles = {"state": shard.folders.get("tags"), "target": shard.folders.get("labels")}
        self._later = {part: repository.folder(path) for part, path in roles.items() if path}
        is_grouped = "position" in self._rows.arrays
        self._pieces = Pieces(self._rows) if is_grouped and any_order and not self._later else None
        self._arrays: dict[str, StoredArray | InInputOrder] = {}
        for part in "features", *BESIDE:
            folder = self._folder(part)
            array = folder.arrays.get(part) if self._pieces else in_input_order(folder, part)
            if array is not None:
                self._arrays[part] = array
        self._names: dict[str, tuple[str, ...]] = {}
        self.features = self._arrays["features"]

    @cached_property
    def levels(self) -> Levels:
        levels: dict[int, list[str]] = {}
        if "level_name" in self._rows.arrays:
            for j, name in zip(self._rows["level_feature"], self._rows["level_name"], strict=True):
                levels.setdefault(int(j), []).append(name)
        return levels

    def column(self, part: str, start: int, stop: int) -> Any:
        """Rows `start:stop` of a part in `BESIDE`; None if there is none."""
        if part not in self._arrays:
            return None
        values, folder = self._arrays[part].read(start, stop), self._folder(part)
        if f"{part}_names" not in folder.arrays:  # numbers, or classes of which no row has one
            return Labels(values, ()) if part == "target" and values.ndim == 1 else values
        if part not in self._names:
            self._names[part] = tuple(folder[f"{part}_names"])
        return Labels(values, self._names[part])

    def keys(self, start: int, stop: int) -> Any:
        """The keys of the input's rows `start:stop`, as Arrow text; None if it had none.

        They are always in the input's order, to which `Batch.places` refers.
        """
        import pyarrow as pa
        import pyarrow.compute as pc

        if (ends := self._rows.arrays.get("key_end")) is None:
            return None
        edges = ends.read(start - 1, stop) if start else np.append(0, ends.read(0, stop))
        text = self._rows.arrays["key_text"].read(int(edges[0]), int(edges[-1]))
        offsets = (edges - edges[0]).astype(np.int32)
        keys = pa.StringArray.from_buffers(len(edges) - 1, *map(pa.py_buffer, (offsets, text)))
        return pc.if_else(pc.equal(keys, ""), None, keys)

    def batches(
        self,
        start: int = 0,
        stop: int | None = None,
        *,
        block_bytes: int = CHUNK_BYTES,
        states: Collection[str] | None = None,
        buffer: Any = None,
        keys: bool = False,
    ) -> Iterator[Batch]:
        """The rows, in blocks of about `block_bytes`.

        Blocks and pieces that hold none of `states` are skipped, but rows of other states may
        still be among those given. With a `buffer` of bytes, at least as large as a block, each
        block's features overwrite the last one's. Rows in the input's order may have their `keys`.
        """
        layout = self.features.layout
        stop = self.shard.rows if stop is None else min(stop, self.shard.rows)
        row_bytes = layout.shape[1] * np.dtype(layout.dtype).itemsize
        step = layout.chunk_rows * max(block_bytes // (layout.chunk_rows * row_bytes), 1)
        out = None
        if buffer is not None:
            out = buffer[: step * row_bytes].view(layout.dtype).reshape(step, -1)
        if self._pieces:
            yield from self._by_pieces(self._pieces, start, stop, step, states, out)
            return
        for edge in range(start - start % layout.chunk_rows, stop, step):
            span = max(edge, start), min(edge + step, stop)
            if states is None or _among(self.column("state", *span), states).any():
                yield self._batch(self.features.read(*span, out), span[0], keys)

    def without_features(self, *, keys: bool = False) -> Iterator[Batch]:
        """All the rows, in batches that have no feature columns."""
        for start in range(0, self.shard.rows, SCANNED_ROWS):
            yield self._batch(
                np.empty((min(SCANNED_ROWS, self.shard.rows - start), 0)), start, keys
            )

    def _batch(self, features: NDArray[Any], start: int, keys: bool) -> Batch:
        beside = {part: self.column(part, start, start + len(features)) for part in BESIDE}
        key = self.keys(start, start + len(features)) if keys else None
        return Batch(features, **beside, key=key, levels=self.levels, places=start)

    def counts_before(self, row: int) -> dict[str, int]:
        """How many rows of each state precede those that `batches(row)` gives."""
        row = self._pieces.edge(row) if self._pieces else row
        if len(self.shard.states) == 1 or not row:
            return dict.fromkeys(self.shard.states, row)
        counts, step = np.zeros(len(self.shard.states), int), CHUNK_BYTES // 4
        for start in range(0, row, step):
            labels = self.column("state", start, min(start + step, row))
            counts += np.bincount(labels.codes, minlength=len(counts))
        return dict(zip(labels.names, counts.tolist(), strict=True))

    def _folder(self, part: str) -> Folder:
        return self._later.get(part, self._rows)

    def _by_pieces(
        self,
        pieces: Pieces,
        start: int,
        stop: int,
        step: int,
        states: Collection[str] | None,
        out: NDArray[Any] | None,
    ) -> Iterator[Batch]:
        """The pieces that begin in `start:stop` and hold rows of these states, each one whole."""
        # Many numeric targets make long rows too, so no more than a chunk of them is held.
        chunks = [self._arrays[part].layout.chunk_rows for part in BESIDE if part in self._arrays]
        scanned = min(SCANNED_ROWS, *chunks)
        for edge in range(start, stop, scanned):
            first, last = pieces.edge(edge), pieces.edge(min(edge + scanned, stop))
            beside = {p: self.column(p, first, last) for p in BESIDE if p in self._arrays}
            places = self._rows.arrays["position"].read(first, last)
            wanted = _among(beside["state"], self.shard.states if states is None else states)
            for some, rows in pieces.blocks(first + np.flatnonzero(wanted), step):
                features = pieces.read(some, out)
                parts = {name: part[rows - first] for name, part in beside.items()}
                yield Batch(features, **parts, levels=self.levels, places=places[rows - first])


def _among(labels: Labels, names: Collection[str]) -> NDArray[np.bool_]:
    return np.array([name in names for name in labels.names])[labels.codes]
