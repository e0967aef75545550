"""Finding a prefilter: the leading principal axes, by randomised subspace iteration.

After Halko, Martinsson and Tropp, "Finding structure with randomness" (2011). Each pass over the
rows multiplies a thin matrix by their covariance, which is never formed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from lifestream.compute.progress import tick
from lifestream.core.arrays import Array, Rows, input_eps
from lifestream.core.features.encoding import Census, Encoding
from lifestream.core.features.feature_map import FeatureMap
from lifestream.core.summarising.screening import gross_cells
from lifestream.pipeline.context import Context
from lifestream.pipeline.moments.spans import Span, divide, length
from lifestream.pipeline.records.schema import columns_of, roles_of
from lifestream_storage.format.catalogue import Catalogue
from lifestream_storage.format.chunks import CHUNK_BYTES
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shard_reader import ShardReader
from lifestream_storage.format.shards import SHARDS
from lifestream_storage.levels import Levels

T = TypeVar("T")

PASSES = 3

_BLOCK_BYTES = 4 * CHUNK_BYTES


def basis_memory(columns: int, width: int) -> tuple[int, int]:
    """The bytes that one task of a pass holds, and that the caller holds meanwhile."""
    thin = 8 * columns * width
    return 2 * thin + 3 * _BLOCK_BYTES + CHUNK_BYTES, 3 * thin


def find_prefilter(
    context: Context, catalogue: Catalogue, rows: Mapping[str, Sequence[int]], width: int
) -> FeatureMap:
    """The map that encodes these rows and projects them onto `width` leading axes."""
    repository, compute = context.repository, context.compute
    columns, shards = len(columns_of(catalogue)), catalogue[SHARDS]
    states: dict[int, set[str]] = {}
    for state, numbers in rows.items():
        for number in numbers:
            states.setdefault(number, set()).add(state)
    memory, beside = basis_memory(columns, width)
    partitions = divide([shards[n] for n in sorted(states)], compute.slots(memory, beside))
    (shift,) = compute.map(partial(_rough_mean, repository), [partitions[0][0]])

    def over_rows(task: Callable[..., T]) -> T:
        with compute.progress("Finding principal axes", sum(map(length, partitions))) as advance:
            totals: list[T] = compute.reduce(
                partial(task, repository, states),
                [partitions],
                need=memory,
                advance=advance,
                size=length,
            )
        return totals[0]

    def iterate(shift: Array, encoding: Encoding | None) -> FeatureMap | None:
        """None if the rows prove to have gaps, and there is no encoding to fill them."""
        axes = np.random.default_rng(0).standard_normal((len(shift), width))
        for _ in range(PASSES):
            count, sums, product = over_rows(partial(_multiply, shift, axes, encoding))
            if encoding is None and np.isnan(sums).any():
                return None
            product -= np.outer(sums, sums @ axes / count)
            del axes
            axes = _orthonormal(product)
            del product
        return FeatureMap(encoding or Encoding.plain(shift + sums / count), axes)

    feature_map = None if roles_of(catalogue).categorical else iterate(shift, None)
    if feature_map is None:
        encoding = over_rows(_census).encoding()
        feature_map = iterate(encoding.fill, encoding)
    assert feature_map is not None
    return feature_map


def _orthonormal(matrix: Array) -> Array:
    from scipy.linalg import qr

    return np.ascontiguousarray(qr(matrix, mode="economic", check_finite=False)[0])


def _rough_mean(repository: Repository, span: Span) -> Array:
    first = ShardReader(repository, span.shard).features.read(0, 32)
    return np.median(first.astype(np.float64), axis=0)


def _sound_rows(
    repository: Repository, states: Mapping[int, set[str]], partition: Sequence[Span]
) -> Iterator[tuple[Rows, Levels]]:
    """Blocks of the rows of these states in each shard, less those with a gross value."""
    buffer = np.empty(_BLOCK_BYTES, np.uint8)
    for shard, start, stop in partition:
        wanted, reader = states[shard.number], ShardReader(repository, shard)
        for batch in reader.batches(
            start, stop, block_bytes=_BLOCK_BYTES, states=wanted, buffer=buffer
        ):
            assert batch.state is not None
            keep = np.array([name in wanted for name in batch.state.names])[batch.state.codes]
            keep[gross_cells(batch.features, batch.levels)[0]] = False
            yield batch.features if keep.all() else batch.features[keep], batch.levels
            tick(len(batch))


def _census(
    repository: Repository, states: Mapping[int, set[str]], partition: Sequence[Span]
) -> Census:
    none = np.zeros(ShardReader(repository, partition[0].shard).features.layout.shape[1])
    blocks = _sound_rows(repository, states, partition)
    return sum((Census.of_rows(*block) for block in blocks), Census(none, none, none, {}))


def _multiply(
    shift: Array,
    axes: Array,
    encoding: Encoding | None,
    repository: Repository,
    states: Mapping[int, set[str]],
    partition: Sequence[Span],
) -> tuple[int, Array, Array]:
    """The count, `Σ d` and `Σ d dᵀ · axes` over the partition's rows, where `d = x − shift`."""
    count, sums, product = 0, np.zeros(len(axes)), np.zeros(axes.shape)
    # Any nearby basis will do, so the rows' own precision is enough.
    exact = any(input_eps(np.dtype(span.shard.dtype)) < 1e-10 for span in partition)
    dtype = np.float64 if exact else np.float32
    axes = axes.astype(dtype, copy=False)
    for rows, _ in _sound_rows(repository, states, partition):
        block: Rows = (encoding(rows) if encoding else rows).astype(dtype, copy=False)
        block -= shift.astype(dtype)
        count += len(block)
        sums += block.sum(axis=0, dtype=np.float64)
        product += block.T @ (block @ axes)
    return count, sums, product
