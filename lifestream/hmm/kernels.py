"""The loops that NumPy cannot vectorise, compiled. Cell -1 is a missing value."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from lifestream.core.arrays import Array
from lifestream.core.compiling import compiled
from lifestream.hmm.cells import Cells
from lifestream.hmm.stream import Flags

Integers = NDArray[np.int64]

_TINY = 1e-12
_NEGATIVE_MASS = 0.05


@compiled
def forward(
    transition: Array,
    table: Array,
    initial: Array,
    starts: Flags,
    beliefs: Array,
    likelihood: Array,
) -> None:
    """From `beliefs[0]`, fill in P(state at t | rows before t) and P(row t | rows before t).

    `table[t, j]` is the likelihood of row `t` in state `j`.
    """
    rows, m = table.shape
    joint = np.empty(m)
    for t in range(rows):
        total = 0.0
        for j in range(m):
            if starts[t]:
                beliefs[t, j] = initial[j]
            joint[j] = beliefs[t, j] * table[t, j]
            total += joint[j]
        likelihood[t] = total
        for i in range(m):
            ahead = 0.0
            for j in range(m):
                ahead += transition[i, j] * joint[j]
            beliefs[t + 1, i] = ahead / total


@compiled
def backward(
    transition: Array, table: Array, starts: Flags, beliefs: Array, ahead: Array, moves: Array
) -> None:
    """Turn `forward`'s beliefs into P(state at t | all rows), and add to the expected `moves`.

    `ahead` is the likelihood of the rows after the last, in each state of the first of them, and
    zero if none follow on. It is left as that of these rows too. `moves` is yet to be multiplied
    by the transition.
    """
    rows, m = table.shape
    future = np.empty(m)
    linked = ahead.sum() > 0
    for t in range(rows - 1, -1, -1):
        total = norm = 0.0
        for j in range(m):
            behind = 0.0 if linked else 1.0
            for i in range(m):
                behind += transition[i, j] * ahead[i]
            future[j] = behind * table[t, j]
            total += beliefs[t, j] * future[j]
            norm += future[j]
        for j in range(m):
            share = beliefs[t, j] / total
            beliefs[t, j] = share * future[j]
            for i in range(m):
                moves[i, j] += ahead[i] * share * table[t, j]
        linked = not starts[t]
        for j in range(m):
            ahead[j] = future[j] / norm if linked else 0.0


@compiled
def best_backward(
    transition: Array, table: Array, starts: Flags, ahead: Array, best: Array
) -> None:
    """Fill in the likelihood of the best path on from each row and state, up to a factor.

    `ahead` is as in `backward`.
    """
    rows, m = table.shape
    linked = ahead.sum() > 0
    for t in range(rows - 1, -1, -1):
        total = 0.0
        for j in range(m):
            future = 0.0 if linked else 1.0
            for i in range(m):
                future = max(future, transition[i, j] * ahead[i])
            best[t, j] = table[t, j] * future
            total += best[t, j]
        linked = not starts[t]
        for j in range(m):
            ahead[j] = best[t, j] / total if linked else 0.0


@compiled
def best_forward(
    transition: Array,
    best: Array,
    initial: Array,
    starts: Flags,
    state: int,
    path: NDArray[np.intp],
) -> None:
    """Fill in the likeliest path on from `state`, which is -1 at the start of a sequence."""
    for t in range(len(best)):
        most, before = -1.0, -1 if starts[t] else state
        for j in range(len(initial)):
            score = best[t, j] * (initial[j] if before < 0 else transition[j, before])
            if score > most:
                most, state = score, j
        path[t] = state


@compiled
def add_by_cell(cells: Cells, weights: Array, sums: Array) -> None:
    """Add each row of `weights` to the row of `sums` for its cell."""
    for t in range(len(cells)):
        if cells[t] >= 0:
            for j in range(weights.shape[1]):
                sums[cells[t], j] += weights[t, j]


@compiled
def count_pairs(cells: Cells, starts: Flags, first: int, lags: Integers, pairs: Integers) -> None:
    """Add each row from `first` on to `pairs[scale, its cell, the cell at lags[scale] before]`."""
    age = 0
    for t in range(len(cells)):
        age = 0 if starts[t] or t == 0 else age + 1
        if t >= first and cells[t] >= 0:
            for scale in range(len(lags)):
                for lag in lags[scale]:
                    if 0 < lag <= age and cells[t - lag] >= 0:
                        pairs[scale, cells[t], cells[t - lag]] += 1


@compiled
def _apply(operator: Array, belief: Array, final: Array, out: Array) -> bool:
    """Write the normalised `operator @ belief` to `out`, and say whether there is one."""
    total = 0.0
    for i in range(len(out)):
        value = 0.0
        for j in range(len(out)):
            value += operator[i, j] * belief[j]
        out[i] = value
        total += final[i] * value
    for i in range(len(out)):
        out[i] /= total
    return total > _TINY


@compiled
def _is_density(readout: Array, belief: Array) -> bool:
    negative = 0.0
    for g in range(len(readout)):
        value = 0.0
        for j in range(len(belief)):
            value += readout[g, j] * belief[j]
        negative += max(-value, 0.0)
    return negative <= _NEGATIVE_MASS


@compiled
def spectral_forward(
    operators: Array,
    readout: Array,
    initial: Array,
    final: Array,
    cells: Cells,
    starts: Flags,
    beliefs: Array,
) -> int:
    """From `beliefs[0]`, fill in the internal state before each row, and count the restarts.

    `operators[-1]` is the sum of the others, and so serves a missing value.
    """
    m = len(initial)
    restarts = 0
    for t in range(len(cells)):
        now, ahead, operator = beliefs[t], beliefs[t + 1], operators[cells[t]]
        if starts[t]:
            for j in range(m):
                now[j] = initial[j]
        if _apply(operator, now, final, ahead) and _is_density(readout, ahead):
            continue
        restarts += 1
        if not _apply(operator, initial, final, ahead):
            for j in range(m):
                ahead[j] = initial[j]
        for _ in range(20):
            if _is_density(readout, ahead):
                break
            for j in range(m):
                ahead[j] = (ahead[j] + initial[j]) / 2
    return restarts
