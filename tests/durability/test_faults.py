"""Full disks, lost workers, clean-ups and other processes."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from lifestream import Store, StoreError
from lifestream_storage.errors import ConflictError
from lifestream_storage.format.repository import Repository
from tests.durability import helpers
from tests.durability.helpers import FEATURES, killed_after, saved, table

ROOT = Path(__file__).parents[2]


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk]
    if sys.platform != "linux" or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("this user cannot mount a small disk")
    yield disk
    subprocess.run(["umount", disk], check=True)


def test_a_disk_that_fills_at_any_point_loses_nothing(small_disk, frames, files):
    steps = [
        lambda store: store.ingest(*files.values(), state_column="site"),
        lambda store: store.fit(1),
        lambda store: "c" in store.status().states and store.forget(state="c"),
    ]
    store, filler, failures = Store(small_disk / "store"), small_disk / "filler", 0
    for step in steps:
        for pages in range(0, 400, 3):
            filler.unlink(missing_ok=True)
            filler.write_bytes(bytes((os.statvfs(small_disk).f_bavail - pages) * 4096))
            try:
                step(store)
                break
            except StoreError as error:
                message, failures = str(error), failures + 1
            assert "No space left on device" in message
            if helpers.catalogue_of(store.location).version:
                assert store.verify().ok
    filler.unlink()
    store.clean(0)
    left = [frame[frame["site"] != "c"] for frame in frames.values()]
    assert failures > 10
    assert helpers.stored_rows(store.location) == helpers.rows_of(*left)
    np.testing.assert_allclose(store.fit(1, shrinkage=0).eigenvalues, helpers.eigenvalues_of(*left))


def test_an_ingest_that_finds_no_room_leaves_nothing_behind(cli, store, tmp_path):
    resource = pytest.importorskip("resource")
    new = saved(tmp_path, "small", table(5)), saved(tmp_path, "large", table(6, rows=5000))
    before, limits = helpers.files_of(store.location), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        ran = cli("ingest", store.location, *new)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert ran.code == 1
    assert "Cannot write" in ran.err
    assert helpers.files_of(store.location) == before
    assert cli("ingest", store.location, *new, "--json").json["rows"] == 5060


def test_a_worker_that_is_killed_while_it_writes_costs_no_row(tmp_path):
    from distributed import Client, LocalCluster

    frames, location = [table(seed, rows=2000) for seed in range(9)], tmp_path / "store"
    files = [saved(tmp_path, seed, frame) for seed, frame in enumerate(frames)]
    Store(location).ingest(files[0], state_column="site")

    def die_after_writing(kind, marker=tmp_path):
        from lifestream_storage.backends.local import LocalBackend

        def sync(backend, folder):
            if kind in folder:
                with suppress(FileExistsError):
                    (marker / kind).mkdir()
                    os.kill(os.getpid(), signal.SIGKILL)

        LocalBackend.sync = sync

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        store = Store(location, client)
        client.run(die_after_writing, "shards")
        store.ingest(files)
        client.wait_for_workers(2, timeout=60)  # or the restarted one would write, and not die
        client.run(die_after_writing, "moments")
        model = store.fit(1, shrinkage=0)
    assert helpers.stored_rows(location) == helpers.rows_of(*frames)
    np.testing.assert_allclose(model.eigenvalues, helpers.eigenvalues_of(*frames))
    assert {path.split("/")[1] for path in helpers.unowned(location)} == {"shards", "moments"}


def test_clean_takes_only_what_is_old_and_has_no_record(cli, store, frames):
    store.fit(1)
    with killed_after(9):
        Store(store.location).ingest(table(5))
    (left,) = helpers.unowned(store.location)
    (notes := Path(store.location, "data/shards/notes.txt")).write_text("mine")
    assert "Spared 1 uncommitted" in cli("clean", store.location).out

    for path in helpers.files_of(store.location):
        os.utime(path, (0, time.time() - 25 * 3600))
    size = sum(path.stat().st_size for path in helpers.files_of(Path(store.location, left)))
    expected = {"folders": 1, "bytes": size, "spared": 0, "packed": 0}
    assert cli("clean", store.location, "--json").json == expected
    assert helpers.unowned(store.location) == {"data/shards/notes.txt"}
    assert notes.exists()
    assert store.verify().ok
    assert cli("clean", store.location, "--grace-hours", -1).code == 2


def test_a_folder_that_was_cleaned_up_can_never_be_committed(store):
    repository = Repository(store.location)
    with repository.new_folder("notes") as folder:
        folder.append("x", ["row"], np.zeros(3))
    store.clean(0)
    store.clean(0)
    with pytest.raises(ConflictError, match="cleaned up"):
        repository.commit(lambda _: {"notes": {"1": {"folders": {"notes": folder.path}}}})


@pytest.mark.parametrize("other", ["clean", "forget"])
@pytest.mark.parametrize("step", ["ingest", "fit", "check", "forget"])
def test_a_step_outlives_another_just_before_each_of_its_commits(
    store, frames, step, other, monkeypatch
):
    store.fit(1, states=["a", "b"])
    new, commit, waiting = table(7, "ae"), Repository.commit, {}

    def interrupted(repository, decide, folders=()):
        if folders and waiting.setdefault(decide.__qualname__, True):
            waiting[decide.__qualname__] = False
            with monkeypatch.context() as plain:
                plain.setattr(Repository, "commit", commit)
                second = Store(store.location)
                if other == "clean":
                    second.clean(0)
                elif "c" in second.status().states and len(waiting) == last:
                    second.forget(state="c")
        return commit(repository, decide, folders)

    last = 2 if step == "fit" else 1
    monkeypatch.setattr(Repository, "commit", interrupted)
    {
        "ingest": lambda: store.ingest(new),
        "fit": lambda: store.fit(1),
        "check": store.check,
        "forget": lambda: store.forget(state="b"),
    }[step]()
    monkeypatch.setattr(Repository, "commit", commit)

    gone = {"c"} if other == "forget" else set()
    gone |= {"b"} if step == "forget" else set()
    everything = [*frames.values(), *[new] * (step == "ingest")]
    left = [frame[~frame["site"].isin(gone)] for frame in everything]
    assert helpers.stored_rows(store.location) == helpers.rows_of(*left)
    assert not helpers.traces(
        store.location, [p for f in everything for p in f["p"][f["site"].isin(gone)]]
    )
    assert step != "fit" or (set(store.model().states), store.model().stale) == (
        set("abcd") - gone,
        (),
    )
    assert store.verify().ok


def test_writers_that_begin_a_store_at_once_agree_on_its_columns(tmp_path):
    frames, barrier = [table(seed) for seed in range(4)], threading.Barrier(4)

    def begin(i):
        barrier.wait()
        columns = [*np.roll(FEATURES, i), "site"]
        Store(tmp_path / "store").ingest(frames[i][columns], state_column="site")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(begin, range(4)))
    found = Store(tmp_path / "store").fit(1, shrinkage=0).eigenvalues
    np.testing.assert_allclose(found, helpers.eigenvalues_of(*frames))


def test_each_fit_among_racing_ingests_and_checks_is_of_one_set_of_shards(tmp_path):
    frames, location = [table(seed) for seed in range(10)], tmp_path / "store"
    Store(location).ingest(frames[0], state_column="site")
    Store(location).fit(1)

    def ingest():
        return sum(Store(location).ingest(frame).rows for frame in frames)

    def fit():
        return [Store(location).fit(1, shrinkage=0, accept=["a", "b"]) for _ in range(4)]

    with ThreadPoolExecutor(5) as pool:
        added, fits = [pool.submit(ingest) for _ in "12"], [pool.submit(fit) for _ in "12"]
        checks = pool.submit(lambda: [Store(location).check() for _ in range(4)])
    checks.result()
    assert sum(future.result() for future in added) == 9 * 60
    for model in fits[0].result() + fits[1].result():
        expected = helpers.eigenvalues_of(*frames[: model.rows // 60])
        np.testing.assert_allclose(model.eigenvalues, expected)
    assert Store(location).verify().ok


def test_a_short_soak_counts_every_acknowledged_row_once():
    command = [sys.executable, "-m", "benchmarks.durability.soak", "--quick"]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    result = json.loads(ran.stdout)
    assert result["kills of writers"] == 12
    assert result["files acknowledged"] > 3
