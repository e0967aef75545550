"""Three writers race on one store and are killed at random. Is every row counted exactly once?

The writers ingest the same files, partly under different names, and note each one that `ingest`
acknowledges. A fourth process fits, checks, forgets, verifies and cleans with no grace, and is
killed too, as is a fifth that packs the store over and over. Each row's time is its identity. A
third of the rows come with their labels. The others' come before or after them, in files of times
or in labelled copies, and some are then corrected.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import random
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lifestream import DataError, InputError, Store
from lifestream.pipeline.labels.stored import state_rows
from lifestream_storage.errors import ConflictError
from lifestream_storage.format.compaction import holding_disowned
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shards import SHARDS

WRITERS, ROWS = 3, 120
FEATURES = [f"x{i}" for i in range(5)]
KEPT, PASSING = ["a", "b", "c"], "passing"
"""Every fourth file also holds rows of the passing state, which is forgotten again and again."""
ROLES: dict[str, Any] = {"state_column": "state", "time_column": "id", "target": "y"}
_PRELOAD = ["lifestream.store", "dask.threaded", "pandas", "pyarrow.dataset", "scipy.stats"]
"""So that a new process starts working at once."""


KINDS = "rows", "labels", "copy", "corrections"
"""Each of the first three labels its own third of the rows. Corrections follow the second's."""


def table(index: int, kinds: Collection[str] = KINDS) -> pd.DataFrame:
    """A file's rows, with the labels that these kinds of file give them."""
    frame = pd.DataFrame(np.random.default_rng(index).normal(size=(ROWS, 5)), columns=FEATURES)
    states = [*KEPT, PASSING] if index % 4 == 3 else KEPT
    ids, third = index * ROWS + np.arange(ROWS), np.arange(ROWS) * 3 // ROWS
    y = np.where(np.isin(KINDS, list(kinds))[third], np.sin(ids) + frame["x0"], np.nan)
    y = np.where((third == 1) & (ids % 2 == 0) & ("corrections" in kinds), np.cos(ids), y)
    return frame.assign(state=np.resize(states, ROWS), id=ids, y=y)


def file_of(folder: Path, index: int, kind: str, copy: int = 0) -> Path:
    path = folder / f"{index}-{kind}-{copy}.parquet"
    if not path.exists():
        frame = table(index, [kind])
        frame = frame if kind in ("rows", "copy") else frame[["state", "id", "y"]]
        frame.to_parquet(staged := folder / f".{os.getpid()}-{path.name}")
        with suppress(FileExistsError):
            os.link(staged, path)
        staged.unlink()
    return path


def note(folder: Path, kind: str, value: Any) -> None:
    with (folder / "notes").open("ab", buffering=0) as notes:  # one write, so never half a line
        notes.write(json.dumps([kind, value]).encode() + b"\n")


def noted(folder: Path, kind: str) -> list[Any]:
    lines = (folder / "notes").read_text().split("\n")[:-1]
    return [value for other, value in map(json.loads, lines) if other == kind]


def write(store: Store, folder: Path, rng: random.Random) -> None:
    done = noted(folder, "acknowledged")
    newest, files = max(index for index, kind in done if kind == "rows"), {}
    for _ in range(rng.randint(1, 3)):
        index = max(newest + rng.randint(-1, 2), 0)
        kind = rng.choice(KINDS if [index, "labels"] in done else KINDS[:3])
        # Under a new name, old labels would rightly count as the latest.
        files[file_of(folder, index, kind, rng.randrange(2) * (kind != "labels"))] = index, kind
    store.ingest(list(files), **ROLES)
    for sent in files.values():
        note(folder, "acknowledged", sent)


def maintain(store: Store, folder: Path, rng: random.Random) -> None:
    step = rng.choice(["fit", "fit", "check", "check", "clean", "forget", "verify"])
    if step == "fit":
        store.fit(2, states=KEPT, accept=KEPT, heads="linear")
    elif step == "check":
        store.check()
    elif step == "clean":
        store.clean(grace_hours=0)
    elif step == "verify":
        if damage := store.verify().damage:
            note(folder, "error", str(damage))
    elif PASSING in store.status().states:
        store.forget(state=PASSING)
    else:
        return
    note(folder, "step", step)


def pack(store: Store, folder: Path, rng: random.Random) -> None:
    if packed := store.clean().packed:
        note(folder, "packed", packed)
    time.sleep(rng.uniform(0, 0.5))


def work(job: Callable[[Store, Path, random.Random], None], folder: Path, seed: int) -> None:
    store, rng = Store(folder / "store", workers=2), random.Random(seed)
    while (parent := multiprocessing.parent_process()) and parent.is_alive():
        try:
            job(store, folder, rng)
        except ConflictError:
            note(folder, "gave up", job.__name__)  # safe, and the user is told
        except Exception:
            note(folder, "error", traceback.format_exc())


def kill_at_random(folder: Path, kills: int, pause: float, seed: int) -> Counter[str]:
    """Until the writers have been killed `kills` times. A kill waits for some progress."""
    context, rng = multiprocessing.get_context("forkserver"), random.Random(seed)
    context.set_forkserver_preload(_PRELOAD)
    jobs = [write] * WRITERS + [maintain, pack]

    def start(job: Any) -> Any:
        process = context.Process(target=work, args=(job, folder, rng.getrandbits(32)))
        process.start()
        return process

    running, killed = [start(job) for job in jobs], Counter[str]()
    try:
        while killed["write"] < kills:
            size = (folder / "notes").stat().st_size
            while (folder / "notes").stat().st_size == size:
                if not all(process.is_alive() for process in running):
                    raise RuntimeError("A process ended by itself.")
                time.sleep(0.01)
            time.sleep(rng.uniform(0, pause))
            (victim,) = rng.choices(range(len(jobs)), [6] * WRITERS + [1, 2])
            running[victim].kill()
            running[victim].join()
            running[victim] = start(jobs[victim])
            killed[jobs[victim].__name__] += 1
    finally:
        for process in running:
            process.kill()
            process.join()
    return killed


def stored_labels(repository: Repository) -> pd.Series:
    """The label of each stored row of the kept states, by its time."""
    return pd.concat(
        pd.Series(np.ravel(batch.target), batch.time)
        for shard in repository.read()[SHARDS].values()
        for state in KEPT
        for batch in state_rows(repository, shard, state)
    )


def soak(folder: Path, kills: int, pause: float = 0.3, seed: int = 0) -> dict[str, Any]:
    from lifestream import LIFE

    store = Store(folder / "store")
    store.ingest(file_of(folder, 0, "rows"), **ROLES)
    store.fit(2)
    note(folder, "acknowledged", (0, "rows"))
    killed = kill_at_random(folder, kills, pause, seed)

    repository = Repository(store.location)
    labels, done = stored_labels(repository), noted(folder, "acknowledged")
    found, present = Counter(labels.index), set(labels.index // ROWS)
    acknowledged = {index for index, kind in done if kind in ("rows", "copy")}
    indexes, labels = sorted(acknowledged | present), labels[~labels.index.duplicated()]
    owed, first, last = (
        pd.concat(table(i, kinds or [k for j, k in done if j == i]) for i in indexes)
        .query(f"state in {KEPT}")
        .set_index("id")
        for kinds in ((), KINDS[:3], KINDS)
    )
    rows = last.assign(y=labels)
    # A file that was committed but never acknowledged may have added labels, or corrected them.
    right = (rows["y"] == last["y"]) | ((rows["y"] == first["y"]) & (owed["y"] != last["y"]))
    learned = rows.dropna()
    with suppress(InputError, DataError):  # it may be gone already
        store.forget(state=PASSING)
    model = store.fit(2, shrinkage=0, accept=KEPT)
    expected = LIFE(2, shrinkage=0, conditional=True).fit(
        learned[FEATURES], learned["y"], states=learned["state"]
    )
    store.clean(grace_hours=0)
    on_disk = {path.relative_to(store.location).as_posix() for path in folder.glob("store/*/*/*")}
    return {
        "kills of writers": killed["write"],
        "kills of the fourth process": killed["maintain"],
        "kills of the fifth": killed["pack"],
        "folders packed": sum(noted(folder, "packed")),
        "archives of the log": len(list(folder.glob("store/archives/*"))),
        "commits": repository.read().version,
        "files acknowledged": len(acknowledged),
        "files committed but never acknowledged": len(present - acknowledged),
        "acknowledgements": len(noted(folder, "acknowledged")),
        "other steps finished": dict(Counter(noted(folder, "step"))),
        "steps that gave up after ten conflicts": dict(Counter(noted(folder, "gave up"))),
        "rows": found.total(),
        "labels": len(learned),
        "faults": {
            "rows lost": sum(row not in found for row in rows.index),
            "labels lost": int((rows["y"].isna() & owed["y"].notna()).sum()),
            "labels wrong or outdated": int((rows["y"].notna() & ~right).sum()),
            "rows counted twice": sum(count > 1 for count in found.values()),
            "wrong fit": not np.allclose(model.eigenvalues, expected.eigenvalues_, rtol=1e-9),
            "damaged files": len(store.verify().damage),
            "folders left over": len(on_disk - repository.read().folders()),
            "packs with deleted data": len(holding_disowned(repository.read())),
            "errors": noted(folder, "error"),
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200, help="of writers")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="a dozen kills")
    options = parser.parse_args()
    kills, pause = (12, 0.15) if options.quick else (options.kills, 0.3)
    with tempfile.TemporaryDirectory() as folder:
        result = soak(Path(folder), kills, pause, options.seed)
    print(json.dumps(result, indent=2))
    raise SystemExit(any(result["faults"].values()))


if __name__ == "__main__":
    main()
