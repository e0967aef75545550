"""Files with hidden regimes, and a look inside the stores that are made of them."""

from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from benchmarks.hmm.planted import slow_regimes
from lifestream.compute.runner import Compute
from lifestream.pipeline.context import Context
from lifestream.pipeline.hmm.models import Learned
from lifestream.pipeline.hmm.statistic import update_statistic
from lifestream.pipeline.records.tables import HMM_MODELS
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shards import SHARDS


def machine(rows, seed=0, stay=40):
    """A frame whose column `x` shows three regimes, and the regimes."""
    rng = np.random.default_rng(seed)
    regimes = slow_regimes(rows, 3, stay, rng)
    x, y = rng.standard_normal((2, rows))
    return pd.DataFrame({"x": x + 5 * regimes, "y": y * (1 + regimes)}), regimes


def saved(folder, *frames, name="part"):
    paths = [folder / f"{name}{number}.parquet" for number in range(len(frames))]
    for path, frame in zip(paths, frames, strict=True):
        frame.to_parquet(path, index=False)
    return paths


def context_of(store):
    return Context(Repository(str(store)), Compute())


def catalogue_of(store):
    return Repository(str(store)).read()


def stored_triples(store, column="x"):
    context, catalogue = context_of(store), catalogue_of(store)
    folder = catalogue[HMM_MODELS][column].folders["model"]
    found = update_statistic(
        context, catalogue, (column,), context.repository.load(folder, Learned).ordering
    )
    assert found.counted == 0
    return found.statistic.whole(found.timeline)


def opened(store, folder):
    return xr.open_zarr(Path(store) / folder, consolidated=False, chunks=None)


def stored_tags(store):
    """Every row's regime, shard after shard, read without lifestream."""
    tags = [opened(store, s.folders["tags"]) for s in catalogue_of(store)[SHARDS].values()]
    names = np.concatenate([t["state_names"].values[t["state"].values] for t in tags])
    return np.array([int(name.removeprefix("regime-")) for name in names])
