"""pandas and Dask data frames."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from typing import Any

import pyarrow as pa

from lifestream_storage.errors import InputError
from lifestream_storage.reading.formats.arrow import ArrowBlock, describe, is_list, list_width
from lifestream_storage.reading.messages import EXCLUDE, cause, quote, refusal
from lifestream_storage.reading.source import Block, Field, Source


class FrameSource(Source):
    def __init__(self, frame: Any) -> None:
        super().__init__("The data frame")
        self._frame = frame
        head = next(self._partitions(), None)
        if head is None:
            raise InputError(f"{self.label} has no rows.")
        names = [str(name) for name in head.columns]
        self.fields = [self._describe(head, name, i) for i, name in enumerate(names)]
        for level, name in enumerate(head.index.names):
            if name is not None and str(name) not in names:
                self.fields.append(self._describe(head, str(name), len(names) + level))

    def _partitions(self) -> Iterator[Any]:
        lazy = hasattr(type(self._frame), "compute")
        parts = (part.compute() for part in self._frame.partitions) if lazy else [self._frame]
        return (part for part in parts if len(part))

    def _describe(self, frame: Any, name: str, position: int) -> Field:
        is_index = position >= frame.shape[1]
        series = _series(frame, position)
        if series.dtype == object:
            series = series.dropna()
        try:
            values = pa.array(series.take(range(min(len(series), 1000))))
        except (pa.ArrowException, TypeError):
            return Field(name, position, "other", is_index=is_index)
        width = list_width(values) if is_list(values.type) else None
        return describe(pa.field(name, values.type), position, width, is_index)

    def blocks(self, fields: Sequence[Field], rows: int) -> Generator[Block, None, None]:
        start = 0
        for part in self._partitions():
            for first in range(0, len(part), rows):
                some = part.iloc[first : first + rows]
                columns = {field: self._convert(some, field) for field in fields}
                yield ArrowBlock(self.label, start, len(some), columns.__getitem__)
                start += len(some)

    def _convert(self, frame: Any, field: Field) -> pa.Array:
        try:
            values = pa.array(_series(frame, field.position), from_pandas=True)
        except (pa.ArrowException, TypeError) as error:
            raise refusal(
                f"{self.label}: column {quote(field.name)} mixes types ({cause(error)}). Convert "
                "it with astype, or leave it out with ",
                EXCLUDE,
                ".",
            ) from error
        return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def _series(frame: Any, position: int) -> Any:
    """A column, or past the last column a level of the index."""
    width = frame.shape[1]
    if position < width:
        return frame.iloc[:, position]
    return frame.index.get_level_values(position - width)
