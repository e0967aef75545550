"""The loops that NumPy cannot vectorise, compiled. Cell -1 is a missing value."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import numba
import numpy as np
from numpy.typing import NDArray

from lifestream.hmm.cells import Cells
from lifestream.hmm.chunks import Floats

_Function = TypeVar("_Function", bound=Callable[..., object])

_TINY = 1e-12
_NEGATIVE_MASS = 0.05


def _compiled(function: _Function) -> _Function:
    options = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract"}}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # No folder is writable, as in a read-only container.
        return numba.njit(**options)(function)


@_compiled
def forward(
    transition: Floats,
    emission: Floats,
    initial: Floats,
    cells: Cells,
    starts: NDArray[np.bool_],
    beliefs: Floats,
    likelihood: Floats,
) -> None:
    """From `beliefs[0]`, fill in P(state at t | rows before t) and P(cell at t | rows before t)."""
    m = len(initial)
    joint = np.empty(m)
    for t in range(len(cells)):
        total = 0.0
        for j in range(m):
            if starts[t]:
                beliefs[t, j] = initial[j]
            joint[j] = beliefs[t, j] * (emission[cells[t], j] if cells[t] >= 0 else 1.0)
            total += joint[j]
        likelihood[t] = total
        for i in range(m):
            ahead = 0.0
            for j in range(m):
                ahead += transition[i, j] * joint[j]
            beliefs[t + 1, i] = ahead / total


@_compiled
def backward(
    transposed: Floats, emission: Floats, cells: Cells, starts: NDArray[np.bool_], futures: Floats
) -> None:
    """From `futures[-1]`, fill in P(rows from t on | state at t - 1), each row up to a factor."""
    m = len(transposed)
    joint = np.empty(m)
    for t in range(len(cells) - 1, -1, -1):
        total = 0.0
        for i in range(m):
            joint[i] = futures[t + 1, i] * (emission[cells[t], i] if cells[t] >= 0 else 1.0)
            total += joint[i]
        for j in range(m):
            behind = 0.0
            for i in range(m):
                behind += transposed[j, i] * joint[i]
            futures[t, j] = 1.0 if starts[t] else behind / total


@_compiled
def _apply(operator: Floats, belief: Floats, final: Floats, out: Floats) -> bool:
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


@_compiled
def _is_density(readout: Floats, belief: Floats) -> bool:
    negative = 0.0
    for g in range(len(readout)):
        value = 0.0
        for j in range(len(belief)):
            value += readout[g, j] * belief[j]
        negative += max(-value, 0.0)
    return negative <= _NEGATIVE_MASS


@_compiled
def spectral_forward(
    operators: Floats,
    readout: Floats,
    initial: Floats,
    final: Floats,
    cells: Cells,
    starts: NDArray[np.bool_],
    beliefs: Floats,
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


@_compiled
def triple_gradients(
    offsets: NDArray[np.int64],
    last_cells: NDArray[np.uint8],
    counts: Floats,
    factors: Floats,
    gradients: Floats,
    likelihood: Floats,
) -> None:
    """Evaluate `Σₖ last[a, k] · middle[b, k] · first[c, k]` at each observed triple.

    Adds the gradient of the log-likelihood in the three `factors` to `gradients`. The triples
    that begin with the pair `b · cells + c` lie between that pair's offset and the next.
    """
    _, size, m = factors.shape
    last, middle, first = factors[0], factors[1], factors[2]
    by_last, by_middle, by_first = gradients[0], gradients[1], gradients[2]
    pair, weighted = np.empty(m), np.empty(m)
    for b in range(size):
        for c in range(size):
            begin, end = offsets[b * size + c], offsets[b * size + c + 1]
            if begin == end:
                continue
            for k in range(m):
                pair[k] = middle[b, k] * first[c, k]
                weighted[k] = 0.0
            for triple in range(begin, end):
                a = last_cells[triple]
                total = 0.0
                for k in range(m):
                    total += last[a, k] * pair[k]
                likelihood[triple] = total
                ratio = counts[triple] / total
                for k in range(m):
                    by_last[a, k] += ratio * pair[k]
                    weighted[k] += ratio * last[a, k]
            for k in range(m):
                by_middle[b, k] += weighted[k] * first[c, k]
                by_first[c, k] += weighted[k] * middle[b, k]


@_compiled
def expected_counts(
    transition: Floats,
    evidence: Floats,
    initial: Floats,
    cells: Cells,
    starts: NDArray[np.bool_],
    posterior: Floats,
    moves: Floats,
    emitted: Floats,
) -> float:
    """Run forward–backward over rows in memory, and return their log-likelihood.

    Fills in `posterior`, and adds to the expected `moves` and `emitted` cells. The last row of
    `evidence` and of `emitted` serves a missing value.
    """
    rows, m = posterior.shape
    ahead, future, joint = initial.copy(), np.ones(m), np.empty(m)
    totals = np.empty(rows)
    for t in range(rows):
        total = 0.0
        for j in range(m):
            joint[j] = (initial[j] if starts[t] else ahead[j]) * evidence[cells[t], j]
            total += joint[j]
        totals[t] = total
        for j in range(m):
            posterior[t, j] = joint[j] / total
        for i in range(m):
            belief = 0.0
            for j in range(m):
                belief += transition[i, j] * posterior[t, j]
            ahead[i] = belief
    for t in range(rows - 1, -1, -1):
        for i in range(m):
            joint[i] = future[i] * evidence[cells[t], i] / totals[t]
            posterior[t, i] *= future[i]
            emitted[cells[t], i] += posterior[t, i]
            future[i] = 1.0 if starts[t] else 0.0
        if t and not starts[t]:
            for i in range(m):
                for j in range(m):
                    step = transition[i, j] * joint[i]
                    future[j] += step
                    moves[i, j] += step * posterior[t - 1, j]
    return np.log(totals).sum()
