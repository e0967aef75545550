"""Turning a source's blocks into batches, by the roles of its columns."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lifestream_storage.batch import Batch, Labels
from lifestream_storage.errors import InputError
from lifestream_storage.messages import Option, decodable
from lifestream_storage.reading import kinds, labels
from lifestream_storage.reading.assignment import assign
from lifestream_storage.reading.columns import Column, ColumnIndex, Matrix
from lifestream_storage.reading.features import FeatureReader
from lifestream_storage.reading.locations import folder_values, split_name
from lifestream_storage.reading.messages import names, no_rows, quote, refusal
from lifestream_storage.reading.missing import Gap
from lifestream_storage.reading.source import Block, Field, Source
from lifestream_storage.reading.times import SERIAL, TimeReader, periods, serial_format
from lifestream_storage.roles import Roles

_FIRST_BLOCK_ROWS = 65_536
_AS_CLASSES = Option("target_type", "class")


class Converter:
    """Converts the blocks of one source. The parameters are those of `Table`.

    Attributes
    ----------
    fields : list of Field
        What each block must hold.
    roles : Roles
        With the features and the target's type, as this source decides them.
    """

    def __init__(
        self,
        source: Source,
        location: str,
        roles: Roles,
        carry: Sequence[str],
        features_only: bool,
        keep_gaps: bool,
    ) -> None:
        self._source, self._keep_gaps = source, keep_gaps
        index = ColumnIndex(source, folder_values(location), roles.exclude)
        quantities = roles.target if roles.target_type == "numeric" else ()
        ignored: list[str] = []
        if features_only:
            named = *roles.state_columns, roles.time_column, roles.sequence_column, roles.key_column
            ignored = [*filter(None, named), *roles.target]
            roles = roles.of_features()
        roles.check()
        self._state = _constant_state(source.label, location, roles)
        columns = assign(index, roles, [*ignored, *carry])
        is_first = roles.features is None
        if is_first:
            categories = [c for c, use in columns.features.items() if use == "category"]
            roles = replace(roles, common_levels=kinds.common_levels(source, categories))
        roles = replace(roles, features=columns.feature_names)
        self.features, self._classes = FeatureReader(columns.features, roles), set(roles.classes)
        self.target = columns.target if _has_labels(source, columns.target) else []
        self._columns = columns = replace(columns, target=self.target)
        self._gappy = np.zeros(len(self.features.columns), bool)
        self._carried = {name: _find_carried(name, index) for name in carry}
        # Cells of a text file pass through as text, so that 007 stays 007, unless they are known
        # to be quantities.
        numeric = {c for c, use in columns.features.items() if use == "numbers"}
        numeric.update(*map(index.find, quantities))
        self._parsed = numeric & {*self._carried.values()} if source.is_text else set()
        others = (
            *columns.state,
            columns.time,
            columns.sequence,
            columns.key,
            *self._carried.values(),
        )
        self.fields = (
            _stored([*self.features.stored, *columns.target, *others]) or source.fields[:1]
        )
        source.check(self.fields)

        first = self._first_block(_stored([columns.time]))
        if columns.time and not roles.date_format:
            roles = replace(roles, date_format=serial_format(source, columns.time, first, is_first))
        self._time = (
            TimeReader(source, columns.time, first, roles.date_format) if columns.time else None
        )
        if self._time and self._time.is_number and roles.state_from not in (None, "filename"):
            problem = " needs dates, but the time column holds plain numbers. Convert it to dates"
            serial = " or, for a spreadsheet's day numbers, pass ", Option("date_format", SERIAL)
            given = Option("state_from", roles.state_from)
            raise refusal(f"{source.label}: ", given, problem, *serial)
        known = set(roles.categorical if not is_first else ())
        uses = zip(columns.feature_names, columns.features.values(), strict=True)
        self.roles = replace(
            roles,
            exclude=(*roles.exclude, *columns.unusable),
            categorical=tuple(name for name, use in uses if use == "category" or name in known),
            date_format=roles.date_format or (self._time.format if self._time else None),
            target=roles.target if columns.target else (),
            target_type=self._target_type(roles) if columns.target else None,
        )

    def _first_block(self, fields: Sequence[Field]) -> Block:
        """Enough rows to judge `fields` by. Without any, one row shows that there are rows."""
        rows = _rows(fields) if fields else 1
        with closing(self._source.blocks(fields or self.fields[:1], rows)) as blocks:
            for block in blocks:
                return block
        raise no_rows(self._source.label)

    def _target_type(self, roles: Roles) -> Literal["class", "numeric"]:
        target, label = self._columns.target, self._source.label
        text = [column.name for column in target if not column.field.is_numeric]
        if len(target) > 1 and (text or roles.target_type == "class"):
            given = names(text or [column.name for column in target])
            problem = f"{label}: several targets must all be numeric, but {given} hold classes. "
            raise refusal(problem, "Name one ", Option("target"), ".")
        if text and roles.target_type == "numeric":
            problem = f"{label}: the target {names(text)} does not hold numbers. "
            raise refusal(problem, "Convert it, or pass ", _AS_CLASSES, ".")
        if roles.target_type or len(target) > 1:
            return roles.target_type or "numeric"
        if target[0].field.kind != "number" or target[0].field.classes:
            return "class"
        fields = [target[0].field]
        with closing(self._source.blocks(fields, _rows(fields))) as blocks:
            whole, few = labels.guess_target_type(map(target[0].values, blocks))
        if whole and not few:
            taken = f"took the target {quote(target[0].name)} as numeric, as its whole numbers "
            self._source.note(taken, "have many values. If they are classes, pass ", _AS_CLASSES)
        return "class" if few else "numeric"

    def __call__(self, block: Block) -> tuple[Batch, list[Gap]]:
        """The block as a batch, and where it has values that make a row unusable."""
        columns = self._columns
        gaps: list[Gap] = []

        def finite(matrix: Matrix) -> NDArray[Any]:
            numbers = matrix.read(block)
            if not (good := np.isfinite(numbers)).all():
                gaps.append((matrix.columns, ~good))
            return numbers

        def note(column: Column, missing: NDArray[np.bool_]) -> None:
            if missing.any():
                gaps.append(([column], missing[:, None]))

        features = self.features.read(block)
        if not (good := np.isfinite(features)).all():
            empty = np.isnan(features)
            self._gappy |= empty.any(axis=0)
            features[empty] = np.nan  # one pattern of bits, so that equal rows hash alike
            if (bad := ~good & ~empty if self._keep_gaps else ~good).any():
                gaps.append((self.features.columns, bad))
        target: Labels | NDArray[np.float64] | None = None
        state = time = sequence = carried = None
        if self.roles.target_type == "numeric":
            target = finite(Matrix(columns.target, np.float64, self.roles.missing_values))
        elif columns.target:
            (column,) = columns.target
            kind = "text" if column.field.classes else column.field.kind
            target = labels.to_classes(column.values(block), kind, self.roles.missing_values)
            target = labels.respelt(target, self._classes, column.field.classes)
            note(column, target.codes < 0)
        if columns.time and self._time:
            time, missing = self._time.read(block)
            note(columns.time, missing)
        if self._state is not None:
            state = labels.constant(self._state, block.rows)
        elif columns.state:
            state = labels.crossed([_required_labels(block, c, "state") for c in columns.state])
        elif self.roles.state_from and time is not None:
            state = periods(time, self.roles.state_from)
        if columns.sequence:
            sequence = _required_labels(block, columns.sequence, "sequence")
        if self._carried:
            carried = pa.table({name: self._carry(block, c) for name, c in self._carried.items()})
        levels = self.features.levels
        indicators = int(self._gappy.sum()) + sum(map(len, levels.values()))
        parts = features, state, target, time, sequence, carried
        key = labels.to_keys(columns.key.values(block)) if columns.key else None
        return Batch(*parts, key=key, levels=levels, indicators=indicators), gaps

    def _carry(self, block: Block, column: Column) -> pa.Array:
        if column in self._parsed and column.field.constant is None:
            return pa.array(Matrix([column]).read(block)[:, 0], from_pandas=True)
        return column.values(block)


def _rows(fields: Sequence[Field]) -> int:
    """The rows of a block that is read only to judge these fields."""
    width = sum(field.width or 1 for field in fields)
    return max(1, min(_FIRST_BLOCK_ROWS, (4 << 20) // width))


def _has_labels(source: Source, target: Sequence[Column]) -> bool:
    """False for a `ClassLabel` that is -1 throughout, as in a test split."""
    if len(target) != 1 or not (field := target[0].field).classes:
        return True
    with closing(source.blocks([field], _FIRST_BLOCK_ROWS)) as blocks:
        return any(block.values(field).null_count < block.rows for block in blocks)


def _constant_state(label: str, location: str, roles: Roles) -> str | None:
    state = split_name(location)[0] if roles.state_from == "filename" else roles.state
    if state is not None and not state.strip():
        problem = "it has no file name" if roles.state_from else "its state's name is empty"
        raise refusal(f"{label}: {problem}. Name the state with ", Option("state"), ".")
    return state and decodable(state)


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


def _find_carried(name: str, index: ColumnIndex) -> Column:
    found = index.require(name, "keep")
    return found[0] if len(found) == 1 else Column(name, found[0].field)


def select_rows(batch: Batch, keep: NDArray[np.bool_]) -> Batch:
    def rows(part: Any) -> Any:
        if isinstance(part, Labels):
            return labels.compact(part[keep])
        return None if part is None else part[keep]

    carried = None if batch.carried is None else batch.carried.filter(keep)
    parts = batch.features, batch.state, batch.target, batch.time, batch.sequence
    features, state, target, time, sequence = map(rows, parts)
    kept = Batch(features, state, target, time, sequence, carried)
    key = None if batch.key is None else batch.key.filter(keep)
    return replace(kept, key=key, levels=batch.levels, indicators=batch.indicators)
