"""Writing users' files through a map that depends on each row's state, in bounded memory."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from lifestream.core.arrays import Array, Rows
from lifestream.life.model import Projection
from lifestream.pipeline.context import Context
from lifestream.pipeline.outputs.jobs import Job, Written, run_jobs, write_output
from lifestream.pipeline.outputs.options import ApplyOptions
from lifestream.pipeline.records.schema import resolve, roles_of
from lifestream.pipeline.streaming import block_size, has_spare_cores
from lifestream_storage.batch import Batch
from lifestream_storage.errors import InputError
from lifestream_storage.format.catalogue import Catalogue
from lifestream_storage.reading import Table, open_tables
from lifestream_storage.roles import Roles

VERSION = "lifestream_model"
"""The column, metadata key or attribute that records the model's version."""
_BLOCK_BYTES = 16 << 20
_CACHED_NUMBERS = 1 << 17
"""So many numbers are mapped at a time, so that the float64 steps in between stay in the cache."""
ONE_STATE = "all"


@dataclass(frozen=True)
class Inputs:
    """How the files are read. Without a state in `roles`, all rows are of one state."""

    roles: Roles
    options: ApplyOptions
    block_bytes: int
    memory: int
    read_ahead: bool = False

    @classmethod
    def of(
        cls, context: Context, catalogue: Catalogue, options: ApplyOptions, *, stateless: bool
    ) -> Inputs:
        stored = roles_of(catalogue)
        given = options.roles()
        roles = replace(stored, state_column=None, state_from=None, state=ONE_STATE)
        if not stateless:
            roles = resolve(stored, given, stateless=False)
        timed = roles.state_from not in (None, "filename")
        roles = replace(roles, time_column=roles.time_column if timed else None)
        block_bytes, memory = block_size(context.compute)
        # Rows are mapped in float64, which takes the room of the larger blocks that are read.
        return cls(
            replace(roles, sequence_column=None),
            options,
            min(block_bytes // 2, _BLOCK_BYTES),
            memory,
        )

    def tables(
        self, files: Sequence[str], *, target: bool = False, carry: bool = False
    ) -> Iterator[Table]:
        """With `carry`, the columns to be passed through come with the rows."""
        how: dict[str, Any] = {
            "drop_nonfinite": self.options.drop_nonfinite,
            "decimal": self.options.decimal,
            "block_bytes": self.block_bytes,
            "read_ahead": self.read_ahead,
        }
        for file, plain in open_tables(files, self.roles, features_only=True, **how):
            roles = replace(self.roles, target=self.roles.target if target else ())
            keep = self.options.keep or plain.others
            yield Table(file, roles, carry=keep if carry else (), **how)


def mapped(maps: Mapping[str, Callable[[Rows], Array]], batch: Batch, width: int) -> Rows:
    """Each row through the map of its state. A batch without states only shows the types."""
    out = np.zeros((len(batch), width), Projection.dtype(batch.features.dtype))
    if batch.state is None:
        return out
    codes, step = batch.state.codes, max(_CACHED_NUMBERS // batch.features.shape[1], 512)
    order = np.argsort(codes, stable=True)
    for rows in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1):
        if (name := batch.state.names[codes[rows[0]]]) not in maps:
            raise InputError(f"A file gained the state {name!r} while it was read. Run this again.")
        together = rows[-1] - rows[0] + 1 == len(rows)
        for start in range(0, len(rows), step):
            some = rows[start : start + step]
            where = slice(some[0], some[-1] + 1) if together else some
            out[where] = maps[name](batch.features[where])
    return out


Writer = Callable[[Table, Batch, str], tuple[Sequence[str], Rows, dict[str, Any]]]
"""From a batch and the output's suffix: the names and values of its numbers, and other columns."""


def write_all(
    context: Context, inputs: Inputs, jobs: Sequence[Job], number: int, writer: Writer
) -> Written:
    """Write every output, and record in it that model `number` made it."""
    inputs = replace(inputs, read_ahead=has_spare_cores(context.compute, len(jobs)))
    task = partial(_write, inputs, number, writer)
    return run_jobs(context, "Writing rows", task, jobs, inputs.memory)


def _write(inputs: Inputs, number: int, writer: Writer, job: Job) -> Written:
    path, files = job
    suffix = os.path.splitext(path.rstrip("/"))[1].lower()  # noqa: PTH122 (it may be a URL)
    carry = suffix not in (".npy", ".zarr")
    names: list[str] = []
    passed: dict[str, None] = {}

    def made(table: Table, batch: Batch) -> Batch:
        names[:], numbers, more = writer(table, batch, suffix)
        if not carry:
            return Batch(numbers)
        if suffix == ".csv":
            more[VERSION] = pa.repeat(number, len(batch))
        own = batch.carried or pa.table({})
        given = dict(zip(own.column_names, own.columns, strict=True))
        # A column that only some files have is empty for the others.
        columns = {
            name: given.get(name, pa.nulls(len(batch))) for name in passed if name not in names
        }
        columns |= more
        return Batch(numbers, carried=pa.table(columns) if columns else None)

    for table in inputs.tables(files):
        passed |= dict.fromkeys(inputs.options.keep or table.others)
    passed.pop(VERSION, None)
    tables = partial(inputs.tables, files, carry=carry)
    like = [made(table, replace(table.first_row(), state=None)) for table in tables()]
    return write_output(path, list(names), tables(), made, like, {VERSION: str(number)})
