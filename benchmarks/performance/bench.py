"""The inputs that the rows of the speed table share, and the limits that they are set against."""

import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from dask.system import CPU_COUNT
from threadpoolctl import threadpool_limits

from benchmarks.performance.data import best, classes_of, in_memory, write_parquet
from lifestream import Store
from lifestream.pipeline.records.tables import MOMENTS
from lifestream_storage.format.repository import Repository


class Bench:
    """1 GB of float32 rows, as `wide` or `narrow` ones. Each input is made when first needed."""

    def __init__(self, scratch, quick):
        self.scratch, self.repeats = scratch, 1 if quick else 3
        self.wide, self.narrow, self.rows = (16, 8, 2000) if quick else (512, 64, 500_000)
        self.many = 5 if quick else 200
        self._names, self._made = itertools.count(), {}

    def best(self, call, before=lambda: None):
        return best(call, self.repeats, before)

    def path(self, suffix=""):
        return self.scratch / f"{next(self._names)}{suffix}"

    def _once(self, key, make):
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def length(self, width):
        return self.rows * self.wide // width

    def arrays(self, width):
        """Rows in four states, and their states."""
        return self._once(("arrays", width), lambda: in_memory(self.length(width), width, 4))

    def parquet(self, width):
        """The same rows, with the column "state"."""
        size = self.length(width), width, 4
        return self._once(("parquet", width), lambda: write_parquet(self.path(".parquet"), *size))

    def store(self, X, tags):
        """Of rows alone, without any moments that were formed on the way in."""
        path = self.path()
        Store(path).ingest({"x": X, "state": tags}, state_column="state")
        Repository(str(path)).commit(lambda now: MOMENTS.put_all(dict.fromkeys(now[MOMENTS])))
        return path

    def empty_store(self, **options):
        """It takes the place of the last one, so that scratch space stays small."""
        shutil.rmtree(self.scratch / "store", ignore_errors=True)
        return Store(self.scratch / "store", **options)

    @cached_property
    def fitted(self):
        """A store of a tenth of the rows, whose model has a target and keeps half the features."""
        X, tags = (part[::10] for part in self.arrays(self.wide))
        columns = {f"f{i}": column for i, column in enumerate(X.T)}
        store, file = Store(self.path()), self.path(".parquet")
        pq.write_table(pa.table(columns | {"state": tags, "y": classes_of(X)}), file)
        store.ingest(file, state_column="state", target="y")
        store.fit(self.wide // 2)
        return store

    def moments(self, path):
        """The time to summarise a store. Its files never change, so links to them are a copy."""

        def copy():
            return Store(shutil.copytree(path, self.path(), copy_function=_link))

        return self.best(Store.update, copy)

    def on_all_cores(self, product, X):
        """The time of `product(X)`, by the faster of the BLAS's threads and Python's."""

        def split():
            with threadpool_limits(1), ThreadPoolExecutor(CPU_COUNT) as pool:
                return list(pool.map(product, np.array_split(X, CPU_COUNT)))

        return min(self.best(lambda: product(X)), self.best(split))

    def bare(self, width):
        X = self.arrays(width)[0]
        return self._once(("bare", width), lambda: self.on_all_cores(lambda A: A.T @ A, X))

    def dask_cov(self, rows, tags):
        """Told where each state begins. It has one run with each of two thread settings."""
        edges = np.searchsorted(tags, np.arange(tags[-1] + 2))
        graphs = [da.cov(rows[a:b], rowvar=False) for a, b in itertools.pairwise(edges)]
        with threadpool_limits(1):
            single = best(lambda: dask.compute(*graphs), 1)
        return min(single, best(lambda: dask.compute(*graphs), 1))

    def plainly(self, outputs):
        """The time to read the wide file, multiply it, and write `outputs` columns of Parquet."""
        file, weights = self.parquet(self.wide), np.ones((outputs, self.wide), np.float32) / 3
        weights += np.eye(outputs, self.wide, dtype=np.float32)

        def run():
            columns = pq.read_table(file).drop_columns("state").columns
            out = weights @ np.stack([column.to_numpy() for column in columns])
            fields = [pa.field(f"z{i}", pa.float32(), nullable=False) for i in range(outputs)]
            table = pa.table(list(out), schema=pa.schema(fields))
            options = {"use_dictionary": False, "compression": None, "write_statistics": False}
            pq.write_table(table, self.scratch / "plain.parquet", **options)

        return self._once(("plainly", outputs), lambda: self.best(run))


def _link(source, target):
    Path(target).hardlink_to(source)
