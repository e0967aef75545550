"""Summarising the states in users' files, before `by_state` maps their rows.

The files are read once if all their states' summaries fit in memory, and otherwise once more for
each group of states that does.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from lifestream.core.arrays import Rows
from lifestream.core.errors import DataError
from lifestream.core.features.feature_map import FeatureMap
from lifestream.core.sample import capacity
from lifestream.core.states import Summary, add
from lifestream.core.summarising.kernel import Coded, Summariser
from lifestream.core.summarising.precision import Precision, product_for_stream
from lifestream.pipeline.context import Context
from lifestream.pipeline.moments.memory import state_memory
from lifestream.pipeline.outputs.by_state import Inputs
from lifestream.pipeline.streaming import has_spare_cores, helpers_beside, ticked
from lifestream_storage.batch import Batch, Labels
from lifestream_storage.errors import InputError
from lifestream_storage.reading import Table
from lifestream_storage.reading.messages import NoRowsError

T = TypeVar("T")
_SUMMARY_BYTES = 256 << 20
"""For the summaries of the states that are read together. More states take more passes."""
_Found = tuple[dict[str, list[str]], dict[str, Any] | None]
"""The files that hold each state; and the states' summaries, or None if they are too many."""


def per_state(
    context: Context,
    inputs: Inputs,
    files: Sequence[str],
    feature_map: FeatureMap,
    finish: Callable[[Summary], T],
    known: Collection[str] = (),
    control: str | None = None,
) -> dict[str, T | None]:
    """For each state in the files, what `finish` makes of its summary.

    With `control`, only the rows of that class are summarised. The result is None for a state
    that has no such rows, and for the `known` states, which are not summarised.
    """
    width, itemsize = feature_map.width(len(inputs.roles.features or ())), 8
    if feature_map.by_column:
        itemsize = max(table.first_row().features.itemsize for table in inputs.tables(files))
    # While two tasks' results are merged, a state has a finished summary beside its running one.
    each = state_memory(width, itemsize) + state_memory(width, itemsize, capacity(width))
    most, cluster = max(_SUMMARY_BYTES // each, 1), context.compute.cluster
    inputs = replace(inputs, read_ahead=has_spare_cores(context.compute, 1))
    # "auto" goes by the first rows, which do not show that a later file is in float64.
    exact = not feature_map.by_column or (itemsize == 8 and context.precision == "auto")
    precision = "float64" if exact else context.precision
    task = partial(_summarise, inputs, feature_map, precision, control, frozenset(known), most)

    def read(wanted: frozenset[str] | None, some: Sequence[str]) -> _Found:
        count = min(cluster.processes() if cluster else 1, len(some))  # one set of sums a process
        with context.compute.progress("Summarising states", None) as advance:
            return context.compute.reduce(
                partial(task, wanted),
                [[some[i::count] for i in range(count)]],
                [partial(_finished, feature_map, finish)],
                merge=partial(_merge, most),
                need=inputs.memory + _SUMMARY_BYTES,
                helpers=helpers_beside(width),
                advance=advance,
            )[0]

    places, found = read(None, files)
    if found is None:
        found, names = {}, sorted(places.keys() - set(known))
        for start in range(0, len(names), most):
            wanted = frozenset(names[start : start + most])
            found |= read(wanted, sorted({f for name in wanted for f in places[name]}))[1] or {}
    return dict.fromkeys(places) | found


def _summarise(
    inputs: Inputs,
    feature_map: FeatureMap,
    precision: Precision,
    control: str | None,
    known: frozenset[str],
    most: int,
    wanted: frozenset[str] | None,
    files: Sequence[str],
) -> _Found:
    """Summarise the `wanted` states. With None, try all but the `known`, if at most `most`."""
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
                        product_for_stream(precision, batch.features), chosen, feature_map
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


def _finished(feature_map: FeatureMap, finish: Callable[[Summary], Any], found: _Found) -> _Found:
    places, summaries = found
    return places, summaries and {
        name: finish(feature_map.summary(own)) for name, own in summaries.items()
    }
