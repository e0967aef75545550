"""Naming the extreme values in users' files, which takes a pass of its own over their rows."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

from lifestream.core.screening import Oddities
from lifestream.core.states import add
from lifestream.life.model import Model
from lifestream.pipeline.context import Context
from lifestream.pipeline.moments.streams import Pass, StreamSummariser, Wanted, screened_groups
from lifestream.pipeline.outputs.writer import Inputs
from lifestream.pipeline.streaming import has_spare_cores, helpers_beside

_SUMMARY_BYTES = 256 << 20
"""For the summaries of the states that are read together. More states take more passes."""


def extreme_notes(
    context: Context,
    inputs: Inputs,
    files: Sequence[str],
    model: Model,
    known: Collection[str] = (),
) -> list[str]:
    """What to say of the values of the states in these files, other than the `known` ones."""
    compute, feature_map, columns = context.compute, model.feature_map, inputs.roles.features or ()
    inputs, precision = replace(inputs, read_ahead=has_spare_cores(compute, 1)), context.precision
    # "auto" goes by the first rows, which do not show that a later file is in float64.
    doubles = (table.first_row().features.itemsize == 8 for table in inputs.tables(files))
    if not feature_map.by_column or (precision == "auto" and any(doubles)):
        precision = "float64"
    tasks = min(compute.cluster.processes() if compute.cluster else 1, len(files))
    room = _SUMMARY_BYTES // (2 * tasks)  # merged summaries stand beside their parts for a moment
    start = partial(StreamSummariser, precision, feature_map, room=room, known=frozenset(known))
    holders: dict[str, list[int]] = {}

    def read(wanted: Wanted) -> Pass:
        numbers = {n for name in wanted for n in holders[name]} if wanted else range(len(files))
        some = [(number, files[number]) for number in sorted(numbers)]
        with compute.progress("Summarising states", None) as advance:
            totals: list[tuple[Pass, dict[str, list[int]]]] = compute.reduce(
                partial(_summarise, partial(start, wanted), inputs),
                [[some[i::tasks] for i in range(min(tasks, len(some)))]],
                need=inputs.memory + _SUMMARY_BYTES,
                helpers=helpers_beside(feature_map.width(len(columns))),
                advance=advance,
            )
        holders.update(totals[0][1] | holders)
        return totals[0][0]

    def place(number: int, row: int) -> str:
        return f"row {row + 1:,} of {files[number]}"

    oddities = Oddities()
    for group in screened_groups(read, model.bounds):
        oddities += group.oddities
    return oddities.notes(columns, place, ingested=True)


def _summarise(
    start: Callable[[], StreamSummariser],
    inputs: Inputs,
    files: Sequence[tuple[int, str]],
) -> tuple[Pass, Mapping[str, list[int]]]:
    """One task's pass over some numbered files, and the numbers of those that hold each state."""
    summariser, holders = start(), dict[str, list[int]]()
    for number, file in files:
        names: set[str] = set()
        for batch in summariser.watch(inputs.batches(file), number):
            names.update(batch.state.names if batch.state else ())
        holders = add(holders, {name: [number] for name in names})
    return summariser.finish(), holders
