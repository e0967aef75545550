"""Arrays that may be lazy. Dask arrays are driven through their own methods, block by block."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial, reduce
from typing import Any

import numpy as np
from scipy.sparse import issparse

from lifestream.core.arrays import Rows
from lifestream.core.errors import DataError
from lifestream.core.extremes.bounds import Fences
from lifestream.core.features.feature_map import FeatureMap
from lifestream.core.states import Summary, add
from lifestream.core.summarising.kernel import Beside, Coded, Summariser, Target
from lifestream.core.summarising.precision import Precision, choose_product
from lifestream.core.threads import in_partitions, stop_if_abandoned
from lifestream.life.model import Projection
from lifestream_storage.levels import Levels

_LEAST_PARTITION = 2**21
"""The number of values that is worth a thread."""
_DENSE_VALUES = 2**23
_PROJECTED_ROWS = 4096


def is_lazy(X: Any) -> bool:
    return hasattr(X, "__dask_graph__") and hasattr(X, "map_blocks")


def is_xarray(X: Any) -> bool:
    return "xarray" in sys.modules and isinstance(X, sys.modules["xarray"].DataArray)


def from_xarray(X: Any) -> Any:
    """A DataArray's own array. One that is still on disk becomes a Dask array."""
    values = X.variable
    return (values if values.chunks is not None or values._in_memory else values.chunk("auto")).data


def like_xarray(X: Any, values: Any, components: Rows | None) -> Any:
    """`values` as a DataArray with the rows of `X`, and its columns or else these `components`."""
    if components is None:
        return X.copy(data=values)
    rows, columns = X.dims
    coords = {name: c for name, c in X.coords.items() if columns not in c.dims}
    return type(X)(values, dims=(rows, "component"), coords=coords | {"component": components})


def row_blocks(X: Any) -> Any:
    """A Dask array in blocks of whole rows."""
    if X.ndim != 2 or X.dtype.kind not in "biuf":
        raise DataError(f"X must be a 2-d array of numbers, not {X.ndim}-d of {X.dtype}.")
    if np.isnan(X.shape).any():
        raise DataError("X has chunks of unknown size. Call X.compute_chunk_sizes() first.")
    return X if X.numblocks[1] == 1 else X.rechunk({0: "auto", 1: -1})


def summarise_any(
    X: Any,
    states: Coded,
    target: Target,
    precision: Precision,
    levels: Levels | None = None,
    features: FeatureMap | None = None,
    fences: Mapping[str, Fences] | None = None,
    beside: Beside | None = None,
) -> dict[str, Summary]:
    """Each state's summary, from a NumPy array, a CSR matrix or a Dask array of whole rows.

    With `fences`, only the states that have some are summarised.
    """
    if features and not features.by_column and precision == "auto":
        precision = "float64"  # the rows cannot show what their features need
    product = choose_product(precision, X.dtype, X.shape, partial(_pilot, X))
    new = partial(Summariser, product, fences, features, fences=fences)
    if not is_lazy(X):
        whole = partial(_summarise_block, X, states, target, new, 0, {}, levels, beside)
        most = 1 if issparse(X) else X.size // _LEAST_PARTITION
        return reduce(add, in_partitions(whole, most, X.shape[1]))

    from dask.base import compute
    from dask.delayed import delayed

    parts, start, seen = [], 0, np.zeros(len(states.names), int)
    for block, size in zip(X.to_delayed().ravel(), X.chunks[0], strict=True):
        rows = slice(start, start + size)
        before = dict(zip(states.names, seen.tolist(), strict=True))
        task = partial(
            _summarise_block,
            states=states[rows],
            target=_cut(target, rows),
            new=new,
            start=start,
            seen=before,
            levels=None,
            beside=_cut_all(beside, rows),
        )
        parts.append(delayed(task, traverse=False)(block))
        start, seen = start + size, seen + np.bincount(states.codes[rows], minlength=len(seen))
    while len(parts) > 1:
        pairs = [delayed(add)(a, b) for a, b in zip(parts[::2], parts[1::2], strict=False)]
        parts = pairs + parts[2 * len(pairs) :]
    return compute(parts[0])[0]


def project_any(X: Any, projection: Projection) -> Any:
    if issparse(X):
        return applied(projection, X)
    if not is_lazy(X):
        out = np.empty((len(X), projection.width), projection.dtype(X.dtype))
        in_partitions(partial(_project_part, X, projection, out), X.size // _LEAST_PARTITION, 1)
        return out
    from dask.array import from_array

    starts = np.cumsum([0, *X.chunks[0][:-1]])[:, None]
    return X.map_blocks(
        partial(_project_block, projection=projection),
        from_array(starts, chunks=1),
        chunks=(X.chunks[0], (projection.width,)),
        meta=np.empty((0, 0), projection.dtype(X.dtype)),
    )


def dense(X: Any) -> Rows:
    return X.toarray() if issparse(X) else np.asarray(X)


def dense_blocks(X: Any) -> Iterator[tuple[slice, Rows]]:
    """A dense array whole, or a sparse one a few rows at a time, with their place in it."""
    if not issparse(X):
        yield slice(0, len(X)), X
        return
    step = max(_DENSE_VALUES // X.shape[1], 1)
    for start in range(0, X.shape[0], step):
        yield (rows := slice(start, start + step)), X[rows].toarray()


def refuse_infinity(X: Any, start: int = 0) -> None:
    for offset in range(0, X.shape[0], 4096):
        if (infinite := np.isinf(dense(X[offset : offset + 4096]))).any():
            row, column = np.argwhere(infinite)[0]
            raise DataError(
                f"X holds infinity in row {start + offset + row}, column {column}. "
                "Make it NaN, which is a gap, or drop the row."
            )


def applied(function: Callable[[Rows], Rows], X: Any) -> Rows:
    """A function of dense rows without infinities, applied to a dense or a sparse array."""
    refuse_infinity(X)
    first, *others = (function(block) for _, block in dense_blocks(X))
    return np.concatenate([first, *others]) if others else first


def _pilot(X: Any, rows: int) -> Rows:
    if is_lazy(X):
        X = X.blocks[:: max(X.numblocks[0] // 4, 1)]
    return dense(X[:: max(X.shape[0] // rows, 1)])


def _cut(target: Target, rows: slice) -> Target:
    return None if target is None else target[rows]


def _cut_all(beside: Beside | None, rows: slice) -> Beside:
    return {name: values[rows] for name, values in (beside or {}).items()}


def _summarise_block(
    X: Rows,
    states: Coded,
    target: Target,
    new: Callable[[], Summariser],
    start: int,
    seen: dict[str, int],
    levels: Levels | None,
    beside: Beside | None,
    partition: int = 0,
    partitions: int = 1,
) -> dict[str, Summary]:
    summariser = new()
    summariser.start_shard(seen)
    try:
        for rows, block in dense_blocks(X):
            parts = block, states[rows], _cut(target, rows), partition, partitions
            more = _cut_all(beside, rows)
            summariser.add(*parts, places=start + rows.start, levels=levels, beside=more)
        return dict(summariser.finish())
    except DataError:
        refuse_infinity(X, start)  # only now worth a pass: it says where
        raise


def _project_part(X: Rows, projection: Projection, out: Rows, part: int, parts: int) -> None:
    begin, end = (len(X) * edge // parts for edge in (part, part + 1))
    for start in range(begin, end, _PROJECTED_ROWS):
        stop_if_abandoned()
        rows = slice(start, min(start + _PROJECTED_ROWS, end))
        with np.errstate(invalid="ignore"):
            features = projection(X[rows], out[rows])
        if not (projection.mixes and np.isfinite(features[:, 0]).all()):
            refuse_infinity(X[rows], start)


def _project_block(X: Rows, start: Rows, projection: Projection) -> Rows:
    refuse_infinity(X, start.item())
    return projection(X)
