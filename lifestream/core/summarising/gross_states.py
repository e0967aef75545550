"""Finding gross states: those in which a column is on another scale altogether.

One such state would be the whole pool's variance in that column, so that the sound states would
look like the odd ones, and their values would drown in its noise.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from lifestream.core.arrays import Array
from lifestream.core.settings import Settings
from lifestream.core.states import States, StatesInMemory, Summary, gross_values

GROSS_RATIO = 1e3


def gross_states(states: States) -> dict[str, tuple[int, float]]:
    """Each such state, with its worst column and how many times the other states' size that is.

    A column's size in a state is its spread or, if that is more, a thousandth of its distance from
    the usual mean. At most a tenth of the states, or one of three, can be gross.
    """
    if len(states.rows) < 3:
        return {}
    found = states.total(_mean_and_spread)
    names, few = sorted(found), max(len(found) // 10, 1)
    means, spreads = np.array([found[name] for name in names]).transpose(1, 0, 2)
    for values in means, spreads:  # where a column is empty, the state is like the others
        usual = np.ma.median(np.ma.masked_invalid(values), axis=0).filled(0)
        np.copyto(values, usual, where=np.isnan(values))
    sizes = np.maximum(spreads, np.abs(means - np.median(means, axis=0)) / GROSS_RATIO)
    # A column that is constant in most states, up to rounding, has no scale to compare with.
    varies = np.median(spreads, axis=0) > 1e-7 * np.median(np.abs(means), axis=0)
    ratios = sizes / np.where(varies, np.sort(sizes, axis=0)[-1 - few], np.inf)
    gross = np.flatnonzero(ratios.max(axis=1) > GROSS_RATIO)
    if len(gross) > few:
        return {}
    return {names[i]: (int(ratios[i].argmax()), float(ratios[i].max())) for i in gross}


def sound_states(
    summaries: Mapping[str, Summary], settings: Settings
) -> tuple[StatesInMemory, dict[str, tuple[int, float]]]:
    """The states to learn from, and the `gross_states` that are left out. An exact fit has none."""
    states = StatesInMemory(summaries, threaded=True)
    gross = {} if settings.shrinkage == 0 else gross_states(states)
    return states.only(summaries.keys() - gross.keys()), gross


def gross_notes(
    summaries: Mapping[str, Summary],
    gross: Mapping[str, tuple[int, float]],
    settings: Settings,
    columns: Sequence[str],
) -> list[str]:
    """What to tell the user of the gross values in these summaries, and of the `gross` states."""
    values = gross_values(summaries.values()).notes(columns, learned=settings.shrinkage == 0)
    return values + gross_state_notes(gross, columns)


def gross_state_notes(gross: Mapping[str, tuple[int, float]], columns: Sequence[str]) -> list[str]:
    return [
        f"Left out state {name!r}, in which {str(columns[column])!r} is on a scale {ratio:.0e} "
        "times that of the other states. Check its units."
        for name, (column, ratio) in gross.items()
    ]


def _mean_and_spread(name: str, summary: Summary) -> dict[str, tuple[Array, Array]]:
    moments, m = summary.moments, summary.moments.n_columns
    between = moments.counts @ (moments.means - moments.mean) ** 2
    variance = np.maximum(moments.scatter.diagonal() + between, 0) / moments.count
    held = np.where(moments.missing() < moments.count, 1, np.nan)
    return {name: (held * moments.mean[:m], held * np.sqrt(variance[:m]))}
