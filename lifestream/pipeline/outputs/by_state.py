"""Streaming files through a map that depends on each row's state, in bounded memory.

The files are read once to summarise their states, and once more to write.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from lifestream.core.arrays import Array, Rows
from lifestream.core.coding.intake import Intake
from lifestream.core.errors import DataError
from lifestream.core.model import Projection
from lifestream.core.sample import capacity
from lifestream.core.states import Summary, add
from lifestream.core.summarising.kernel import Coded, Summariser
from lifestream.core.summarising.precision import Precision, product_for_stream
from lifestream.core.summarising.running import WAITING_ROWS
from lifestream.pipeline.context import Context
from lifestream.pipeline.ingest.staging import HELPERS, block_size, has_spare_cores, ticked
from lifestream.pipeline.outputs.jobs import Job
from lifestream.pipeline.outputs.options import ApplyOptions
from lifestream.pipeline.records.schema import resolve, roles_of
from lifestream_storage.batch import Batch, Labels
from lifestream_storage.errors import InputError
from lifestream_storage.format.catalogue import Catalogue
from lifestream_storage.reading import Table, open_tables
from lifestream_storage.reading.messages import NoRowsError
from lifestream_storage.roles import Roles
from lifestream_storage.writing import write_table

T = TypeVar("T")

VERSION = "lifestream_model"
"""The column, metadata key or attribute that records the model's version."""
_SUMMARY_BYTES = 256 << 20
"""For the summaries of the states that are read together. More states take more passes."""
_BLOCK_BYTES = 16 << 20
_CACHED_NUMBERS = 1 << 17
"""Are mapped at a time, so that the float64 steps in between stay in the cache."""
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


def per_state(
    context: Context,
    inputs: Inputs,
    files: Sequence[str],
    intake: Intake,
    finish: Callable[[Summary], T],
    known: Collection[str] = (),
    control: str | None = None,
) -> dict[str, T | None]:
    """`finish` of the summary of each state in the files.

    It is None for the `known` states, and for those with no rows of the class `control`.
    """
    columns, prefilter = len(inputs.roles.features or ()), intake.prefilter
    width = columns if prefilter is None else prefilter.shape[1]
    itemsize = (
        8
        if prefilter is not None
        else max(t.first_row().features.itemsize for t in inputs.tables(files))
    )
    # A state's running sums and its finished ones, its waiting rows, and its sample while merging.
    each = width * (16 * width + itemsize * (WAITING_ROWS + 2 * capacity(width)))
    most, cluster = max(_SUMMARY_BYTES // each, 1), context.compute.cluster
    inputs = replace(inputs, read_ahead=has_spare_cores(context.compute, len(files)))
    precision = context.precision if prefilter is None else "float64"
    task = partial(_summarise, inputs, intake, precision, control, frozenset(known), most)

    def read(wanted: frozenset[str] | None, some: Sequence[str]) -> _Found:
        count = min(cluster.processes() if cluster else 1, len(some))  # one set of sums a process
        with context.compute.progress("Summarising states", None) as advance:
            return context.compute.reduce(
                partial(task, wanted),
                [[some[i::count] for i in range(count)]],
                [partial(_finished, intake, finish)],
                merge=partial(_merge, most),
                need=inputs.memory + _SUMMARY_BYTES,
                helpers=HELPERS,
                advance=advance,
                size=lambda files: 0,
            )[0]

    places, found = read(None, files)
    if found is None:
        found, names = {}, sorted(places.keys() - set(known))
        for start in range(0, len(names), most):
            wanted = frozenset(names[start : start + most])
            found |= read(wanted, sorted({f for name in wanted for f in places[name]}))[1] or {}
    return dict.fromkeys(places) | found


_Found = tuple[dict[str, list[str]], dict[str, Any] | None]
"""The files that hold each state, and the states' summaries unless they are too many."""


def _summarise(
    inputs: Inputs,
    intake: Intake,
    precision: Precision,
    control: str | None,
    known: frozenset[str],
    most: int,
    wanted: frozenset[str] | None,
    files: Sequence[str],
) -> _Found:
    places: dict[str, list[str]] = {}
    chosen, crowded = set(wanted or ()), False
    summariser: Summariser | None = None
    for file in files:
        seen: set[str] = set()
        try:
            tables = inputs.tables([file], target=control is not None)
            for batch in ticked(chain(*map(Table.batches, tables))):
                assert batch.state is not None
                seen.update(batch.state.names)
                if wanted is None and not crowded:
                    chosen.update(seen - known)
                    crowded = len(chosen) > most
                if not crowded and chosen:
                    summariser = summariser or Summariser(
                        product_for_stream(precision, batch.features), chosen, intake
                    )
                    rows = slice(None) if control is None else _of_class(batch, control)
                    states = Coded(batch.state.codes[rows], batch.state.names)
                    summariser.add(batch.features[rows], states, levels=batch.levels)
        except NoRowsError:  # an empty partition, which the writer passes over too
            continue
        except DataError as error:
            raise InputError(f"{file}: {error}") from None
        for name in seen:
            places.setdefault(name, []).append(file)
    return places, None if crowded else dict(summariser.finish() if summariser else ())


def _of_class(batch: Batch, name: str) -> Rows:
    if not isinstance(batch.target, Labels) or name not in batch.target.names:
        return np.zeros(len(batch), bool)
    return batch.target.codes == batch.target.names.index(name)


def _merge(most: int, first: _Found, second: _Found) -> _Found:
    places = add(first[0], second[0])
    if first[1] is None or second[1] is None or len(first[1].keys() | second[1].keys()) > most:
        return places, None
    return places, add(first[1], second[1])


def _finished(intake: Intake, finish: Callable[[Summary], Any], found: _Found) -> _Found:
    places, summaries = found
    return places, summaries and {
        name: finish(intake.summary(own)) for name, own in summaries.items()
    }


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
) -> tuple[int, int, list[str]]:
    """The rows that were written and dropped, and the readers' notes."""
    inputs = replace(inputs, read_ahead=has_spare_cores(context.compute, len(jobs)))
    task = partial(_write, inputs, number, writer)
    with context.compute.progress("Writing rows", None) as advance:
        done = context.compute.map(
            task, jobs, need=inputs.memory, helpers=HELPERS, advance=advance, size=lambda job: 0
        )
    rows, dropped, notes = zip(*done, strict=True)
    return sum(rows), sum(dropped), [note for some in notes for note in some]


def _write(inputs: Inputs, number: int, writer: Writer, job: Job) -> tuple[int, int, list[str]]:
    path, files = job
    suffix = os.path.splitext(path.rstrip("/"))[1].lower()  # noqa: PTH122 (it may be a URL)
    carry = suffix not in (".npy", ".zarr")
    dropped, notes, names = 0, [], list[str]()
    passed: dict[str, None] = {}

    def made(table: Table, batch: Batch) -> Batch:
        names[:], numbers, more = writer(table, batch, suffix)
        if not carry:
            return Batch(numbers)
        if suffix == ".csv":
            more[VERSION] = pa.repeat(number, len(batch))
        given = (
            dict(zip(batch.carried.column_names, batch.carried.columns, strict=True))
            if batch.carried
            else {}
        )
        # A column that only some files have is empty for the others.
        columns = {
            name: given.get(name, pa.nulls(len(batch))) for name in passed if name not in names
        }
        columns |= more
        return Batch(numbers, carried=pa.table(columns) if columns else None)

    for table in inputs.tables(files):
        passed |= dict.fromkeys(inputs.options.keep or table.others)
    passed.pop(VERSION, None)
    like = []
    for table in inputs.tables(files, carry=carry):
        first = table.first_row()
        like.append(made(table, replace(first, state=None)))

    def batches() -> Iterator[Batch]:
        nonlocal dropped
        for table in inputs.tables(files, carry=carry):
            yield from (made(table, batch) for batch in ticked(table.batches()))
            dropped += table.dropped
            notes.extend(table.notes)

    rows = write_table(path, list(names), batches(), like, {VERSION: str(number)})
    return rows, dropped, notes
