"""A file or an array, read by its columns' roles."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lifestream_storage import limits
from lifestream_storage.batch import Batch, Labels
from lifestream_storage.errors import InputError
from lifestream_storage.reading import labels
from lifestream_storage.reading.columns import Catalogue, Column, Matrix, make_plan
from lifestream_storage.reading.formats import open_location, open_object
from lifestream_storage.reading.locations import fingerprint, folder_values, normalise, split_name
from lifestream_storage.reading.messages import exclude_options, names, quote, reading
from lifestream_storage.reading.missing import Gap, Tally, incomplete_rows
from lifestream_storage.reading.source import Block, Field
from lifestream_storage.reading.times import TimeReader, periods
from lifestream_storage.roles import Roles

_FIRST_BLOCK_ROWS = 65_536
_MOST_ROWS = 262_144
_BLOCKS_TO_TALLY = 8
_ROWS_TO_COUNT = 64


class Table:
    """One source of rows. Opening it reads its header and first block, and checks the roles.

    Parameters
    ----------
    source
        A path or URL; a NumPy, pandas, Dask or xarray object; or a dict of arrays.
    roles
        What the columns are for. With `features` given, columns are aligned to them by name.
    drop_nonfinite
        Drop and count the rows that lack a finite feature, target or time, rather than refuse.
    carry
        Columns to pass through in `Batch.carried`.
    features_only
        Ignore the state, target, time and sequence, and any column that is not a feature.
    decimal
        The decimal mark of a text file, "." or ",". By default the file's numbers show it.
    block_bytes
        About how large a batch is.

    Attributes
    ----------
    roles : Roles
        With `features` and `target_type` filled in, and no target if this source has none.
    dropped : int
        The rows that `batches` has dropped so far.
    notes : list of str
        What the user should know about how the source was read.

    Raises
    ------
    InputError
        Here or from `batches`, for any fault of the source. Batches that came before the error
        must be discarded.
    """

    def __init__(
        self,
        source: Any,
        roles: Roles,
        *,
        drop_nonfinite: bool = False,
        carry: Sequence[str] = (),
        features_only: bool = False,
        decimal: str | None = None,
        block_bytes: int = 32 << 20,
    ) -> None:
        if decimal not in (None, ".", ","):
            raise InputError(f"--decimal must be . or , and not {decimal!r}.")
        self.dropped = 0
        self._drop = drop_nonfinite
        self._guessed_classes = False
        self._is_first = roles.features is None
        self._location = self._fingerprint = ""
        self._label = "The input"
        if isinstance(source, str | os.PathLike):
            self._label = self._location = normalise(os.fspath(source))
            self._fingerprint = fingerprint(self._location)
        with self._reading():
            self._source = (
                open_location(self._location, decimal) if self._location else open_object(source)
            )
            self._label = self._source.label
            self.notes = self._source.notes
            self._resolve(roles, carry, features_only)
        row_bytes = self._features.dtype.itemsize * sum(f.width or 1 for f in self._fields)
        self._rows = min(max(1, block_bytes // row_bytes), _MOST_ROWS)

    def _resolve(self, roles: Roles, carry: Sequence[str], features_only: bool) -> None:
        catalogue = Catalogue(self._source, folder_values(self._location))
        given = roles
        ignored: list[str] = []
        if features_only:
            named = roles.state_column, roles.time_column, roles.sequence_column
            ignored = [*filter(None, named), *roles.target]
            roles = Roles(exclude=roles.exclude, features=roles.features)
        roles.check()
        self._state = self._constant_state(roles)
        plan = make_plan(catalogue, roles, [*ignored, *carry], strict=not features_only)
        self._plan = plan
        self._features = Matrix(plan.features)
        quantities = given.target if given.target_type == "numeric" else ()
        numeric = {*plan.features}.union(*map(catalogue.find, quantities))
        self._carried = {name: _find_carried(name, catalogue) for name in carry}
        # Cells of a text file pass through as text, so that 007 stays 007, unless they are known
        # to be quantities.
        self._parsed = numeric & {*self._carried.values()} if self._source.is_text else set()
        others = plan.state, plan.time, plan.sequence, *self._carried.values()
        used = [*plan.features, *plan.target, *others]
        self._fields = _stored(used)
        self._source.check(self._fields)

        first = self._first_block(_stored([*plan.target[:1], plan.time]))
        self._time = TimeReader(self._source, plan.time, first) if plan.time else None
        if self._time and self._time.is_number and roles.state_from not in (None, "filename"):
            raise InputError(
                f"{self._label}: --state-from {roles.state_from} needs dates, but the time column "
                "holds plain numbers. Convert it to dates, or use --state-column."
            )
        self.roles = replace(
            roles,
            features=plan.feature_names,
            target=roles.target if plan.target else (),
            target_type=self._target_type(roles, first) if plan.target else None,
        )

    def _first_block(self, fields: Sequence[Field]) -> Block:
        """Enough rows to judge `fields` by. Without any, one row shows that there are rows."""
        width = sum(field.width or 1 for field in fields)
        rows = max(1, min(_FIRST_BLOCK_ROWS, (4 << 20) // width)) if fields else 1
        with closing(self._source.blocks(fields or self._fields[:1], rows)) as blocks:
            for block in blocks:
                return block
        raise InputError(
            f"{self._label} has no rows. If it is still being written, run again when it is "
            "complete."
        )

    def _constant_state(self, roles: Roles) -> str | None:
        state = roles.state
        if roles.state_from == "filename":
            if not self._location:
                raise InputError(f"{self._label} has no file name to be its state. Use --state.")
            state = split_name(self._location)[0]
        if state is not None and not state.strip():
            raise InputError(f"{self._label}: the state's name is empty. Give one with --state.")
        return state

    def _target_type(self, roles: Roles, first: Block) -> Any:
        target = self._plan.target
        text = [column.name for column in target if not column.field.is_numeric]
        if len(target) > 1 and (text or roles.target_type == "class"):
            raise InputError(
                f"{self._label}: several targets must all be numeric, but classes were given in "
                f"{names(text or [column.name for column in target])}. Name one --target."
            )
        if text and roles.target_type == "numeric":
            raise InputError(
                f"{self._label}: the target {names(text)} does not hold numbers. Convert it, or "
                "pass --target-type class."
            )
        if roles.target_type or len(target) > 1:
            return roles.target_type or "numeric"
        if target[0].field.kind != "number":
            return "class"
        whole, few = labels.guess_target_type(target[0].values(first))
        if whole and not few:
            self._source.note(
                f"took the target {quote(target[0].name)} as numeric, as its whole "
                "numbers have many values. If they are classes, pass --target-type class."
            )
        self._guessed_classes = few
        return "class" if few else "numeric"

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Name the source in errors. A change to it explains any other fault, so comes first."""
        try:
            with reading(self._label):
                yield
        except InputError:
            self._check_unchanged()
            raise

    def _check_unchanged(self) -> None:
        if self._fingerprint and fingerprint(self._location) != self._fingerprint:
            raise InputError(
                f"{self._label} changed while it was being read, so it may still be being "
                "written. Run again when it is complete."
            )

    def batches(self) -> Iterator[Batch]:
        """The rows in order, in non-empty batches. Each call starts from the first row."""
        self.dropped = 0
        states: set[str] = set()
        classes: set[str] = set()
        width = len(self._plan.features)
        tally = Tally(self._plan.features, can_exclude=self._is_first)
        with self._reading(), closing(self._source.blocks(self._fields, self._rows)) as blocks:
            for block in blocks:
                batch, gaps = self._convert(block)
                tally.add(block, gaps)
                if self._is_first and not block.start:
                    self._note_row_numbers(batch.features)
                if gaps:
                    if not self._drop:
                        raise self._refusal(tally, blocks)
                    batch = _select(batch, ~incomplete_rows(gaps))
                    self.dropped = tally.incomplete
                if batch.state is not None:
                    states.update(batch.state.names)
                    limits.check_states(self._label, len(states), width)
                if isinstance(batch.target, Labels):
                    classes.update(batch.target.names)
                    limits.check_classes(self._label, len(classes), width)
                if len(batch):
                    yield batch
            if self.dropped == tally.rows:
                raise InputError(
                    f"{self._label}: --drop-nonfinite leaves none of its rows. {tally.losses()}"
                )
        self._check_unchanged()
        if 2 * self.dropped > tally.rows:
            self._source.note(f"--drop-nonfinite dropped most of its rows. {tally.losses()}")
        if self._guessed_classes and len(classes) > labels.MOST_GUESSED_CLASSES:
            self._source.note(
                f"took the target as classes by its first rows, but it has {len(classes):,} "
                "values. If it is a quantity, start a new store with --target-type numeric."
            )
        for role, found in (("states", states), ("classes", classes)):
            if alike := labels.lookalikes(found):
                self._source.note(
                    f"the {role} {quote(alike[0])} and {quote(alike[1])} look alike, but are "
                    "kept apart. If they are one, spell them the same."
                )

    def _note_row_numbers(self, features: NDArray[Any]) -> None:
        """A counter differs between states by construction, and drifts in every later file."""
        head = features[:_ROWS_TO_COUNT]
        if len(head) == _ROWS_TO_COUNT:
            counters = np.flatnonzero((head[1:] == head[:-1] + 1).all(axis=0) & (head[0] < head[1]))
            if found := [self._plan.features[j].name for j in counters.tolist()]:
                self._source.note(
                    f"took {names(found)} as a feature, but it counts up by one like a row "
                    f"number. If it is one, start a new store with {exclude_options(found)}"
                )

    def _convert(self, block: Block) -> tuple[Batch, list[Gap]]:
        plan = self._plan
        gaps: list[Gap] = []

        def finite(matrix: Matrix) -> NDArray[Any]:
            numbers = matrix.read(block)
            if not (good := np.isfinite(numbers)).all():
                gaps.append((matrix.columns, ~good))
            return numbers

        def note(column: Column, missing: NDArray[np.bool_]) -> None:
            if missing.any():
                gaps.append(([column], missing[:, None]))

        features = finite(self._features)
        target: Labels | NDArray[np.float64] | None = None
        state = time = sequence = carried = None
        if self.roles.target_type == "numeric":
            target = finite(Matrix(plan.target, np.float64))
        elif plan.target:
            target = labels.to_classes(plan.target[0].values(block), plan.target[0].field.kind)
            note(plan.target[0], target.codes < 0)
        if plan.time and self._time:
            time, missing = self._time.read(block)
            note(plan.time, missing)
        if self._state is not None:
            state = labels.constant(self._state, block.rows)
        elif plan.state:
            state = _required_labels(block, plan.state, "state")
        elif self.roles.state_from and time is not None:
            state = periods(time, self.roles.state_from)
        if plan.sequence:
            sequence = _required_labels(block, plan.sequence, "sequence")
        if self._carried:
            carried = pa.table({name: self._carry(block, c) for name, c in self._carried.items()})
        return Batch(features, state, target, time, sequence, carried), gaps

    def _carry(self, block: Block, column: Column) -> pa.Array:
        if column in self._parsed and column.field.constant is None:
            return pa.array(Matrix([column]).read(block)[:, 0], from_pandas=True)
        return column.values(block)

    def _refusal(self, tally: Tally, rest: Iterator[Block]) -> InputError:
        """Count a little further, so that one message shows the size of the problem."""
        whole_file = False
        try:
            for _ in range(_BLOCKS_TO_TALLY):
                if (later := next(rest, None)) is None:
                    whole_file = True
                    break
                tally.add(later, self._convert(later)[1])
        except InputError:
            pass  # The earlier fault is the one to report.
        return tally.error(whole_file=whole_file)


def _required_labels(block: Block, column: Column, role: str) -> Labels:
    found = labels.to_labels(column.values(block))
    if (empty := found.codes < 0).any():
        raise InputError(
            f"{block.where(int(empty.argmax()))}: the {role} column {quote(column.name)} is "
            f"empty. Every row needs a {role}: fill it in, or delete the row."
        )
    return found


def _stored(columns: Sequence[Column | None]) -> list[Field]:
    """The fields that must be read from the source for these columns."""
    return list({c.field: None for c in columns if c and c.field.constant is None})


def _find_carried(name: str, catalogue: Catalogue) -> Column:
    found = catalogue.require(name, "passing through")
    return found[0] if len(found) == 1 else Column(name, found[0].field)


def _select(batch: Batch, keep: NDArray[np.bool_]) -> Batch:
    def rows(part: Any) -> Any:
        if isinstance(part, Labels):
            return labels.compact(part[keep])
        return None if part is None else part[keep]

    carried = None if batch.carried is None else batch.carried.filter(keep)
    parts = batch.features, batch.state, batch.target, batch.time, batch.sequence
    features, state, target, time, sequence = map(rows, parts)
    return Batch(features, state, target, time, sequence, carried)
