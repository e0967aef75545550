"""Small tables, and ways to see and to harm what is on the disk."""

import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

from lifestream import LIFE
from lifestream.pipeline.labels.stored import as_values, state_rows
from lifestream_storage.backends import local as backend
from lifestream_storage.format import repository
from lifestream_storage.format.shard_reader import ShardReader
from lifestream_storage.format.shards import SHARDS

FEATURES = ["p", "q", "r"]


def table(seed, states="ab", rows=60, labelled=False):
    """Every value is its own, so that a search for its bytes finds that row alone."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(rows, 3)), columns=FEATURES)
    frame["site"] = np.resize(list(states), rows)
    frame["r"] += frame["site"].map(lambda name: ord(name[0]) % 7)
    return frame.assign(y=rng.choice(["no", "yes"], rows)) if labelled else frame


def saved(folder, name, frame):
    frame.to_parquet(path := Path(folder, f"{name}.parquet"))
    return path


def eigenvalues_of(*frames, conditional=False):
    rows = pd.concat(frames)
    life = LIFE(1, shrinkage=0, conditional=conditional)
    return life.fit(
        rows[FEATURES], rows["y"] if conditional else None, states=rows["site"]
    ).eigenvalues_


def files_of(location):
    return sorted(path for path in Path(location).rglob("*") if path.is_file())


def traces(location, values):
    """The files that hold the bytes of any of these numbers."""
    needles = [value.tobytes() for value in np.asarray(values, np.float64).ravel()]
    contents = {path: path.read_bytes() for path in files_of(location)}
    return [path for path, data in contents.items() if any(n in data for n in needles)]


def catalogue_of(location):
    return repository.Repository(str(location)).read(may_be_new=True)


def unowned(location):
    present = {path.relative_to(location).as_posix() for path in Path(location).glob("data/*/*")}
    return present - catalogue_of(location).folders()


def stored_rows(location):
    """How often each (state, first value) is among the store's rows."""
    store, found = repository.Repository(str(location)), Counter()
    for shard in store.read(may_be_new=True)[SHARDS].values():
        for batch in ShardReader(store, shard).batches() if shard.has_rows else ():
            states = np.array(batch.state.names)[batch.state.codes]
            found.update(zip(states.tolist(), batch.features[:, 0].tolist(), strict=True))
    return found


def rows_of(*frames):
    return Counter(pair for frame in frames for pair in zip(frame["site"], frame["p"], strict=True))


def shards_of(location):
    return list(catalogue_of(location)[SHARDS].values())


def stored_labels(location):
    """How often each (state, first value, label) is among the store's rows. None is no label."""
    store, rows = repository.Repository(str(location)), Counter()
    for shard in shards_of(location):
        for state in shard.states:
            for batch in state_rows(store, shard, state):
                labels = as_values(batch.target).ravel() if batch.labelled.any() else batch.labelled
                labels = np.where(batch.labelled, labels, None).tolist()
                rows.update(
                    (state, *row) for row in zip(batch.features[:, 0].tolist(), labels, strict=True)
                )
    return rows


def labels_of(*frames):
    rows = (row for f in frames for row in zip(f["site"], f["p"], f["y"], strict=True))
    return Counter((state, value, None if pd.isna(y) else y) for state, value, y in rows)


def delete(path):
    path.unlink()


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip(path, seed=0):
    data, rng = bytearray(path.read_bytes()), np.random.default_rng([seed, path.stat().st_size])
    data[rng.integers(len(data))] ^= 1 << int(rng.integers(8))
    path.write_bytes(data)


class Killed(BaseException):
    pass


@contextmanager
def killed_after(operations):
    """Stores opened in here die at a change to the disk, and do nothing more, not even clean up.

    A write that is hit leaves half its bytes. Yields a list that is not empty once they died.
    """
    lock, left, died = threading.Lock(), [operations], []

    def spend():
        with lock:
            left[0] -= 1
            if left[0] < 0:
                died.append(True)
                raise Killed

    class Dying(backend.LocalBackend):
        def write(self, key, *parts):
            if left[0] == 0:
                data = b"".join(map(bytes, parts))
                super().write(key, data[: len(data) // 2])
            spend()
            super().write(key, *parts)

        def sync(self, folder):
            spend()

        def create(self, key, data):
            spend()
            return super().create(key, data)

        def delete(self, key):
            spend()
            super().delete(key)

        def delete_folder(self, folder):
            for entry in sorted(self.walk(folder))[:1]:
                self.delete(entry.key)
            spend()
            super().delete_folder(folder)

        def prune(self):
            if not died:
                super().prune()

    with mock.patch.object(repository, "open_backend", Dying):
        try:
            yield died
        except Killed:
            assert died
