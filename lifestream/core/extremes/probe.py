"""Each column's range and a few of the rows, chosen so that their order cannot matter.

A row's key is a hash of its values alone, and the probe holds the distinct rows with the smallest
keys: a bottom-k sketch, which merges exactly. A `Sample` cannot serve, as its keys hash each row's
position too.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lifestream.core.arrays import Array, Rows, axes, folded

_HALF = np.uint64(32)


def probe_rows(columns: int) -> int:
    """How many rows a probe holds: enough to tell a tenth of them from a sixth."""
    return 512 if columns <= 64 else 256


@dataclass(frozen=True, eq=False)
class Probe:
    """A category's cells are NaN here, as gaps are, since its codes have no size."""

    ends: Array = axes("end", "probed_column")
    """The least and the greatest value of each column, among all the rows."""
    keys: NDArray[np.uint64] = axes("probed")
    counts: Array = axes("probed")
    """How often each of the `rows` occurred."""
    rows: Rows = axes("probed", "probed_column")

    @classmethod
    def of(
        cls,
        X: Rows,
        categories: Collection[int] = (),
        weights: Array | None = None,
        earlier: Probe | None = None,
        ends: Array | None = None,
    ) -> Probe:
        """The probe of `X` and of any `earlier` rows. `ends` is `column_ends(X)`, if known."""
        ends = column_ends(X) if ends is None else ends.copy()
        if np.isnan(ends).any():
            ends = column_ends(X, np.fmin, np.fmax)
        ends[:, list(categories)] = np.nan

        # A quick hash gives the leading half of each key, which rules out nearly all rows.
        bits, size = X.view(f"u{X.itemsize}"), probe_rows(X.shape[1])
        leading = _leading_hash(bits)
        full = earlier is not None and len(earlier.keys) == size
        bar = int(earlier.keys[-1] >> _HALF) if earlier and full else _bar(leading, size)
        chosen = np.flatnonzero(leading <= bar)
        keys = leading[chosen].astype(np.uint64) << _HALF | _trailing_hash(bits[chosen])
        rows = X[chosen].astype(np.result_type(X.dtype, np.float32), copy=False)
        rows[:, list(categories)] = np.nan
        new = cls(ends, keys, np.ones(len(keys)) if weights is None else weights[chosen], rows)
        return earlier + new if earlier else new._smallest()

    def __add__(self, other: Probe) -> Probe:
        ends = np.array([np.fmin(self.ends, other.ends)[0], np.fmax(self.ends, other.ends)[1]])
        full = len(self.keys) == probe_rows(self.rows.shape[1])
        new = np.flatnonzero(other.keys <= self.keys[-1]) if full else np.arange(len(other.keys))
        if not len(new):
            return replace(self, ends=ends)
        pairs = (self.keys, other.keys), (self.counts, other.counts), (self.rows, other.rows)
        parts: list[Any] = [np.concatenate([mine, theirs[new]]) for mine, theirs in pairs]
        return Probe(ends, *parts)._smallest()

    def typical_rows(self) -> Rows:
        """Rows whose quantiles stand for those of all the rows: each as often as it occurred."""
        counts, most = self.counts, probe_rows(self.rows.shape[1])
        if len(counts) == most:  # each stands for many others, so one common row must not swamp it
            counts = np.minimum(counts, np.sort(counts)[-most // 10])
        size = int(np.clip(round(counts.sum()), len(counts), most))
        places = (np.arange(size) + 0.5) * counts.sum() / size
        return self.rows[np.searchsorted(np.cumsum(counts), places)]

    def _smallest(self) -> Probe:
        keys, first, same = np.unique(self.keys, return_index=True, return_inverse=True)
        kept = slice(probe_rows(self.rows.shape[1]))
        counts = np.asarray(np.bincount(same, self.counts), float)
        return Probe(self.ends, keys[kept], counts[kept], self.rows[first[kept]])


def column_ends(X: Rows, least: np.ufunc = np.minimum, most: np.ufunc = np.maximum) -> Array:
    """(2, columns): the least and greatest values. By default a column with a gap gives NaN."""
    long, m = folded(X), X.shape[1]
    return np.array([end.reduce(end.reduce(long).reshape(-1, m)) for end in (least, most)], float)


@cache
def _multipliers(columns: int, dtype: str) -> Rows:
    odd = np.random.PCG64(0).random_raw(columns) | np.uint64(1)
    return odd.astype(dtype)


def _leading_hash(bits: Rows) -> NDArray[np.uint32]:
    """Multiply-shift hashing. Integers add exactly, wherever in memory a row lies."""
    wide = bits.itemsize == 8
    sums = np.einsum("ij,j->i", bits, _multipliers(bits.shape[1], "u8" if wide else "u4"))
    # The offset keeps a row of zeros, which may be common, from always coming first.
    return (sums >> _HALF if wide else sums).astype(np.uint32) + np.uint32(0x9E3779B9)


def _trailing_hash(bits: Rows) -> NDArray[np.uint64]:
    """Tells rows of round numbers apart too, whose low bits are all zero."""
    mixed = bits.astype(np.uint64)
    mixed ^= mixed >> _HALF
    return np.einsum("ij,j->i", mixed, _multipliers(2 * bits.shape[1], "u8")[::-2]) >> _HALF


def _bar(hashes: NDArray[np.uint32], size: int) -> int:
    """The greatest of the `size` smallest distinct hashes."""
    ordered = np.sort(hashes)
    return int(ordered[np.append(True, ordered[1:] != ordered[:-1])][:size][-1])
