"""For `.ci/pythons`: `write FOLDER` leaves a store, and `read FOLDER` uses one from elsewhere."""

import sys
from pathlib import Path

import numpy as np
import xarray as xr
import zarr

from lifestream import Store
from tests.cluster.job import write_inputs


def write(folder):
    inputs, store = write_inputs(folder / "inputs"), Store(folder / "store")
    store.ingest(inputs / "old*.parquet", state_column="site")
    np.save(folder / "eigenvalues.npy", store.fit().eigenvalues)
    store.ingest(inputs / "new.parquet")
    store.check()
    store.transform(inputs / "new.parquet", to=folder / "features.zarr")


def read(folder):
    inputs, store = folder / "inputs", Store(folder / "store")
    assert store.verify().ok
    groups = {
        path: xr.load_dataset(path, engine="zarr", consolidated=False)
        for path in folder.glob("store/data/*/*.zarr")
    }
    rows = [group["features"] for path, group in groups.items() if path.parent.name == "shards"]
    assert sum(map(len, rows)) == 14_000

    assert store.ingest(inputs).rows == 0
    assert store.ingest(copied(inputs / "old00.parquet")).rows == 0  # known by content alone
    assert store.check().states["later"].verdict == "drift"
    store.transform(inputs / "new.parquet", to=folder / "features.npy")
    theirs = xr.load_dataset(folder / "features.zarr", engine="zarr", consolidated=False)
    np.testing.assert_allclose(np.load(folder / "features.npy"), theirs["features"], atol=1e-9)
    # A refit reads the other's moments, and leaves out the rows that it found to drift.
    np.testing.assert_allclose(store.fit().eigenvalues, np.load(folder / "eigenvalues.npy"), 1e-10)


def copied(file):
    copy = file.parents[1] / "renamed.parquet"
    copy.write_bytes(file.read_bytes())
    return copy


if __name__ == "__main__":
    for action, folder in zip(sys.argv[1::2], map(Path, sys.argv[2::2]), strict=True):
        {"write": write, "read": read}[action](folder)
        print(f"Python {sys.version.split()[0]}, Zarr {zarr.__version__}: {action} {folder.name}")
