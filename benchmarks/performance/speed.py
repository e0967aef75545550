"""The speed table: lifestream and its peers in one run, on the same cores. For Linux.

python -m benchmarks.performance.speed [--scratch DIR] [--only WORK ...] [--quick]
"""

import argparse
import itertools
import os
import shutil
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pyarrow.parquet as pq
from dask.system import CPU_COUNT
from sklearn.decomposition import IncrementalPCA
from threadpoolctl import threadpool_limits

from benchmarks.performance.data import best, command, hardware, in_memory, show, write_parquet
from lifestream import LIFE, Store


class Bench:
    def __init__(self, scratch, quick):
        self.scratch, self.quick = scratch, quick
        self.repeats = 1 if quick else 3
        self.width, self.rows, self.many = (16, 2000, 5) if quick else (512, 500_000, 200)
        self._names = itertools.count()

    def path(self, suffix=""):
        return self.scratch / f"{next(self._names)}{suffix}"

    def store(self, X, tags):
        path = self.path()
        Store(path).ingest({"x": X, "state": tags}, state_column="state")
        return path

    def copy(self, path):
        """A store's files never change, so links to them are a copy."""
        return shutil.copytree(path, self.path(), copy_function=lambda a, b: Path(b).hardlink_to(a))

    def moments(self, path, **options):
        return best(Store.update, self.repeats, lambda: Store(self.copy(path), **options))

    def bare(self, X):
        """`XᵀX` of rows in memory on all cores: by the faster of BLAS's threads and ours."""

        def split():
            with threadpool_limits(1), ThreadPoolExecutor(CPU_COUNT) as pool:
                return sum(pool.map(lambda part: part.T @ part, np.array_split(X, CPU_COUNT)))

        return min(best(lambda: X.T @ X, self.repeats), best(split, self.repeats))

    def dask_cov(self, rows, tags):
        """Given where each state begins and ends, and with the better number of BLAS threads."""
        edges = np.searchsorted(tags, np.arange(tags[-1] + 2))
        graphs = [da.cov(rows[a:b], rowvar=False) for a, b in itertools.pairwise(edges)]
        with threadpool_limits(1):
            single = best(lambda: dask.compute(*graphs), 2 if rows.shape[1] == 512 else 1)
        return min(single, best(lambda: dask.compute(*graphs), 1))


def versus(work, ours, name, theirs, target):
    show(work, f"{ours:.2f} s", f"{name}, {theirs:.2f} s", f"{theirs / ours:.2f}× its rate", target)


def within(work, ours, name, theirs, target):
    show(work, f"{ours:.2f} s", f"{name}, {theirs:.2f} s", f"{ours / theirs:.2f}× its time", target)


def moments(bench):
    for width in (16,) if bench.quick else (64, 512, 2048):
        X, tags = in_memory(2 * bench.rows * bench.width // width, width, 4)
        path, work = bench.store(X, tags), f"Moments from a store, {len(X):,} × {width:,}"
        ours, target = bench.moments(path), (lambda text, w=width: text if w == 512 else "")
        versus(work, ours, "bare product", bench.bare(X), target("≥ 0.7"))
        (shard,) = (path / "data" / "shards").iterdir()
        stored = da.from_zarr(shard / "features")
        versus("", ours, "`dask.array.cov`", bench.dask_cov(stored, tags), target("≥ 4"))
        part, batch = X[: len(X) // 8], max(5 * width, 4096)
        pca = 8 * best(lambda part=part, batch=batch: IncrementalPCA(batch_size=batch).fit(part), 1)
        versus("", ours, "IncrementalPCA", pca, target("≥ 15"))


def estimator(bench):
    sizes = (64, 4), (512, 4), (2048, 4), (512, 200)
    for width, states in ((16, 4),) if bench.quick else sizes:
        X, tags = in_memory(bench.rows, width, states)
        ours = best(lambda X=X, tags=tags: LIFE().fit(X, states=tags), bench.repeats)
        work, aimed = (
            f"`LIFE.fit`, {len(X):,} × {width:,}, {states} states",
            (width, states) == (512, 4),
        )
        versus(work, ours, "bare product", bench.bare(X), "≥ 0.5" if aimed else "")
        peer = bench.dask_cov(da.from_array(X, ("auto", -1), name=False), tags)
        versus("", ours, "`dask.array.cov`", peer, "≥ 3" if aimed else "")


def parquet(bench):
    for width in (16,) if bench.quick else (64, 512, 2048):
        rows = 2 * bench.rows * bench.width // width
        file = write_parquet(bench.path(".parquet"), rows, width, 4)

        def ours(store, file=file):
            store.ingest(file, state_column="state")
            store.fit()

        seconds = best(ours, bench.repeats, lambda: Store(bench.path()))
        least = best(lambda file=file: pq.read_table(file), bench.repeats)
        least += bench.bare(in_memory(rows, width, 4)[0])
        work = f"Parquet to a model, {rows:,} × {width:,}"
        within(work, seconds, "reading + bare product", least, "≤ 2" if width == 512 else "")
        if width == bench.width:
            least += best(lambda file=file: write_plainly(file), bench.repeats)
            within("", seconds, "those + a synced copy of the file", least, "")


def write_plainly(file):
    copy = shutil.copyfile(file, file.with_suffix(".copy"))
    with copy.open("rb") as written:
        os.fsync(written.fileno())
    copy.unlink()


def interleaved(bench):
    size = 2 * bench.rows, bench.width, bench.many
    mixed, tidy = (
        bench.moments(bench.store(*in_memory(*size, interleaved=i))) for i in (True, False)
    )
    within(f"Moments of {bench.many} interleaved states", mixed, "sorted", tidy, "≤ 1.5")


def scaling(bench):
    def job(rows):
        file, path = write_parquet(bench.path(".parquet"), rows, bench.width, 4), bench.path()
        steps = command("ingest", path, file, "--state-column", "state"), command("fit", path)
        return sum(step[0] for step in steps), max(step[1] for step in steps)

    (time_1, peak_1), (time_10, peak_10) = job(bench.rows // 2), job(5 * bench.rows)
    within(f"`ingest` and `fit`, {5 * bench.rows:,} rows", time_10, "a tenth", time_1, "≤ 11")
    memory = f"{peak_10 / 1e6:.0f} MB", f"a tenth, {peak_1 / 1e6:.0f} MB"
    show("", *memory, f"{peak_10 / peak_1:.2f}× its memory", "≤ 1.2")


def increment(bench):
    new = in_memory(bench.rows // 10, bench.width, 1, seed=1)[0]

    def add(store):
        store.ingest({"x": new}, state="new")
        store.update()

    def into(states):
        path = bench.store(*in_memory(200 * states, bench.width, states))
        Store(path).update()
        return best(add, 2 * bench.repeats, lambda: Store(bench.copy(path)))

    work = f"A shard of {len(new):,} rows into {5 * bench.many:,} states"
    within(work, into(5 * bench.many), "into 10", into(10), "≤ 1.5")


def workers(bench):
    path = bench.store(*in_memory(4 * bench.rows, bench.width, 4))
    two, one = bench.moments(path, workers=2), bench.moments(path, workers=1)
    versus("Moments on two workers", two, "one", one, "≥ 1.7")


def startup(bench):
    path, shards = bench.path(), 25 * bench.many
    rows = np.random.default_rng(0).normal(size=(shards, 2, 4))
    Store(path).ingest(
        [{"x": x, "s": np.full(2, i % 100)} for i, x in enumerate(rows)], state_column="s"
    )
    shutil.rmtree(path / "data")  # so that opening a shard would fail
    for work, arguments in (
        ("`--help`", ["--help"]),
        (f"`status`, {shards:,} shards", ["status", path]),
    ):
        show(work, f"{min(command(*arguments)[0] for _ in range(bench.repeats)):.2f} s", "", "", "")


WORK = moments, estimator, parquet, interleaved, scaling, increment, workers, startup


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scratch", help="a folder with 25 GB free")
    parser.add_argument("--only", nargs="+", choices=[work.__name__ for work in WORK])
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args(arguments)
    warnings.simplefilter("ignore")
    print(hardware(), end="\n\n")
    show("Work", "lifestream", "Against", "Ratio", "Target")
    show(*["---"] * 5)
    for work in WORK:
        if not options.only or work.__name__ in options.only:
            with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
                work(Bench(Path(scratch), options.quick))


if __name__ == "__main__":
    main()
