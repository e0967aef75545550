"""Arrow's own files, which Feather 2 is too, and Hugging Face's folders of them."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from lifestream_storage.reading.files import File
from lifestream_storage.reading.formats.arrow import ArrowSource
from lifestream_storage.reading.messages import no_rows

_END_OF_STREAM = bytes([255] * 4 + [0] * 4)


def open_feather(location: str) -> ArrowSource:
    return _open(location, [location])


def open_hugging_face(location: str) -> ArrowSource:
    """What `Dataset.save_to_disk` wrote. Its other Arrow files are caches, and are not listed."""
    with File(f"{location}/state.json").open() as state:
        listed = json.load(state)["_data_files"]
    return _open(location, [f"{location}/{file['filename']}" for file in listed])


def _open(label: str, locations: list[str]) -> ArrowSource:
    files = list(map(File, locations))
    with _batches(files[0]) as (schema, batches):
        if len(files) == 1 and not any(map(len, batches)):
            raise no_rows(label, is_complete=True)

    def read(names: list[str], rows: int) -> Iterator[pa.RecordBatch]:
        for file in files:
            with _batches(file) as (_, batches):
                yield from (batch.select(names) for batch in batches)

    return ArrowSource(label, schema, read)


@contextmanager
def _batches(file: File) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    with file.open() as stream:
        if stream.read(6) == b"ARROW1":
            reader = pa.ipc.open_file(stream)
            yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))
            return
        stream.seek(max(0, file.size - len(_END_OF_STREAM)))
        if stream.read() != _END_OF_STREAM:  # Arrow would take a part of a stream for the whole.
            raise EOFError("it is neither an Arrow file nor a finished Arrow stream")
        stream.seek(0)
        reader = pa.ipc.open_stream(stream)
        yield reader.schema, iter(reader)
