"""Packing small folders: nothing is lost, doubled or left unerased, whatever happens meanwhile."""

import pickle
import shutil
from collections import Counter
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from lifestream import DamagedStoreError, Store
from lifestream.pipeline.moments.cache import StoredSummary, as_stored
from lifestream_storage.backends.local import LocalBackend
from lifestream_storage.format import compaction
from lifestream_storage.format.packs import PACKS, Contents, places
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shard_reader import ShardReader
from lifestream_storage.format.shards import SHARDS
from tests.durability import helpers
from tests.durability.helpers import cut, delete, flip, killed_after, saved, table

FIXTURES = Path(__file__).parents[1] / "fixtures"
DAYS = [table(day, "abcdefgh"[day : day + 2], 20) for day in range(7)] + [table(7, "z", 20)]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packs")
    store = Store(folder / "store", workers=1)
    store.ingest([saved(folder, i, day) for i, day in enumerate(DAYS)], state_column="site")
    store.update()
    return folder


@pytest.fixture
def loose(original, tmp_path):
    """Eight small shards. The moments of their nine states are packed already."""
    return Store(shutil.copytree(original / "store", tmp_path / "store"), workers=1)


@pytest.fixture
def packed(loose):
    assert loose.clean().packed == 16
    return loose


def contents(location):
    """Every folder that is in use, as plain values."""
    repository = Repository(str(location))
    catalogue = repository.read()
    folders = map(repository.folder, catalogue.folders() - catalogue[PACKS].keys())
    return {
        one.path: repr((one.format, one.values))
        + repr(
            {name: (dims, a.dtype, a.shape, a.tolist()) for name, (dims, a) in one.arrays.items()}
        )
        for one in map(Contents.of, folders)
    }


def pack_of(store, kind):
    (path,) = (p for p in helpers.catalogue_of(store.location)[PACKS] if f"/{kind}/" in p)
    return Path(store.location, path)


def test_packing_changes_no_folder_and_no_result(loose):
    before, files = contents(loose.location), helpers.files_of(loose.location)
    loose.clean()
    assert contents(loose.location) == before
    assert len(helpers.files_of(loose.location)) < len(files) / 2
    assert loose.clean().packed == 0
    fitted = loose.fit(1, shrinkage=0).eigenvalues
    np.testing.assert_allclose(fitted, helpers.eigenvalues_of(*DAYS))
    assert loose.ingest(DAYS[2].sample(frac=1, random_state=0)).rows == 0
    assert loose.verify().damage == ()


def test_folders_of_any_shapes_and_types_come_back_and_open_with_xarray(tmp_path):
    repository, rng = Repository(str(tmp_path)), np.random.default_rng(0)
    for i in range(20):
        with repository.new_folder("notes") as folder:
            folder.values = {"i": i}
            folder.append("even", ["row", "x"], rng.normal(size=(i * 700, 9)))
            ragged = rng.normal(size=(3, i % 4)).astype(["f2", "f8", "?", "M8[ns]"][i % 3])
            folder.append("ragged", ["a", "b"], ragged)
            folder.append("time", ["t"], np.arange(i).astype("M8[ns]"))
            if i % 2:
                folder.append("text", ["word"], np.array(["é", "", "x" * i], object))
        repository.commit({"notes": {str(i): {"folders": {"notes": folder.path}}}})
    before = contents(tmp_path)
    assert compaction.compact(repository) == 20
    assert contents(tmp_path) == before
    (path,) = tmp_path.glob("data/notes/*")
    dataset = xr.open_zarr(path, consolidated=False)
    assert dataset["even"].shape == (190 * 700, 9)
    assert list(dataset["text"].to_numpy()[:3]) == ["é", "", "x"]


def test_daily_packs_are_merged_and_stay_few(tmp_path):
    repository = Repository(str(tmp_path))
    for day in range(13):
        paths, packs = repository.save_all("notes", [{"day": day}] * 8)
        notes = {path: {"folders": {"notes": path}} for path in paths}
        repository.commit({"notes": notes} | PACKS.put_all(packs))
        Store(tmp_path).clean()
        assert len(list(tmp_path.glob("data/notes/*"))) <= 3
    days = Counter(
        repository.folder(path).values["day"] for path in repository.read().tables["notes"]
    )
    assert days == dict.fromkeys(range(13), 8)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_released_store_can_be_packed(tmp_path, monkeypatch, version):
    monkeypatch.setattr(compaction, "FEWEST_MEMBERS", 1)
    for name in ("store", "wide"):
        store = Store(shutil.copytree(FIXTURES / version / name, tmp_path / name))
        before, model = contents(store.location), store.model()
        assert store.clean().packed > len(before) / 2
        assert contents(store.location) == before
        np.testing.assert_array_equal(store.model().eigenvalues, model.eigenvalues)
        assert store.verify().damage == ()


def test_a_reader_that_began_earlier_follows_its_rows(loose):
    def opened(repository):
        return ShardReader(repository, repository.read()[SHARDS][1])

    stale, early = Repository(loose.location), opened(Repository(loose.location))
    shard = stale.read()[SHARDS][1]
    loose.clean()
    later = opened(Repository(loose.location))
    loose.forget(shard=8)  # which moves them to yet another pack
    worker = pickle.loads(pickle.dumps(stale))
    for reader in early, later, ShardReader(stale, shard), ShardReader(worker, shard):
        np.testing.assert_array_equal(next(reader.batches()).features, DAYS[0][helpers.FEATURES])


def test_one_state_is_read_without_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr("lifestream_storage.format.packs.SMALL_BYTES", 1000)
    store = Store(tmp_path / "store", workers=1)
    store.ingest(table(0, [f"s{i}" for i in range(40)], 1600), state_column="site")
    store.update()
    chunks, read, read_into = (
        list(pack_of(store, "moments").glob("*/c/*/*")),
        [],
        LocalBackend.read_into,
    )
    monkeypatch.setattr(
        LocalBackend, "read_into", lambda s, key, *b: read.append(key) or read_into(s, key, *b)
    )
    store.fit(1, states=["s3", "s30"])
    assert 0 < len({key for key in read if "/moments/" in key}) < len(chunks) / 3


@pytest.mark.parametrize("step", ["pack", "forget"])
def test_a_kill_at_any_point_loses_nothing_and_leaves_nothing(loose, tmp_path, step):
    if step == "forget":
        loose.clean()
    kept = DAYS if step == "pack" else DAYS[:-1]
    for operations in count(0, 3):
        copy = shutil.copytree(loose.location, tmp_path / str(operations))
        with killed_after(operations) as died:
            dying = Store(copy, workers=1)
            dying.clean() if step == "pack" else dying.forget(state="z")
        assert helpers.stored_rows(copy) in (helpers.rows_of(*DAYS), helpers.rows_of(*kept))
        store = Store(copy, workers=1)
        store.forget(state="z") if "z" in store.status().states else store.clean(0)
        assert helpers.stored_rows(copy) == helpers.rows_of(*DAYS[:-1])
        assert not helpers.traces(copy, DAYS[-1]["p"])
        assert not helpers.unowned(copy)
        if not died:
            break
    assert operations > 20


@pytest.mark.parametrize("rival", ["forget", "clean", "replace"])
@pytest.mark.parametrize("moment", ["before", "after"])
def test_packing_yields_to_whatever_happens_while_it_writes(
    loose, original, monkeypatch, rival, moment
):
    write, other = compaction.write_pack, Store(loose.location, workers=1)
    act = {
        "forget": lambda: other.forget(state="z"),
        "clean": other.clean,
        "replace": lambda: other.ingest(original / "7.parquet", changed="replace"),
    }

    def interrupted(folder, members, full):
        if "/shards/" not in folder.path:
            return write(folder, members, full)
        monkeypatch.undo()
        pack = moment == "after" and write(folder, members, full)
        act[rival]()
        return pack or write(folder, members, full)

    monkeypatch.setattr(compaction, "write_pack", interrupted)
    loose.clean()
    catalogue, kept = helpers.catalogue_of(loose.location), DAYS[: 8 - (rival == "forget")]
    assert helpers.stored_rows(loose.location) == helpers.rows_of(*kept)
    assert bool(helpers.traces(loose.location, DAYS[-1]["p"])) == (rival != "forget")
    assert len(places(catalogue[PACKS])) == sum(len(p.members) for p in catalogue[PACKS].values())
    assert not compaction.holding_disowned(catalogue)
    assert not helpers.unowned(loose.location)


def test_forget_and_replace_erase_from_packs(tmp_path):
    store = Store(tmp_path / "store", workers=1)
    store.ingest([saved(tmp_path, i, day) for i, day in enumerate(DAYS)], state_column="site")
    store.fit(1)
    store.clean()
    store.forget(state="c")
    store.ingest(saved(tmp_path, 7, new := table(9, "z", 20)), changed="replace")
    rows = pd.concat(DAYS)
    assert not helpers.traces(store.location, rows["p"][rows["site"].isin(["c", "z"])])
    left = rows[~rows["site"].isin(["c", "z"])], new
    assert helpers.stored_rows(store.location) == helpers.rows_of(*left)
    np.testing.assert_allclose(store.fit(1, shrinkage=0).eigenvalues, helpers.eigenvalues_of(*left))


def test_verify_names_any_damaged_file_of_a_pack(packed):
    for i, path in enumerate(helpers.files_of(pack_of(packed, "shards"))):
        data = path.read_bytes()
        [flip, cut, delete][i % 3](path)
        assert {Path(packed.location, d.file) for d in packed.verify().damage} == {path}
        path.write_bytes(data)


@pytest.mark.parametrize("name", ["zarr.json", "moments.means/zarr.json", "moments.means/c/0/0"])
def test_repair_mends_a_pack_of_moments(packed, name):
    flip(pack_of(packed, "moments") / name)
    assert packed.verify(repair=True).ok
    assert packed.verify().damage == ()
    fitted = packed.fit(1, shrinkage=0).eigenvalues
    np.testing.assert_allclose(fitted, helpers.eigenvalues_of(*DAYS))


def test_damaged_rows_in_a_pack_are_kept_until_they_are_stored_afresh(packed, original):
    flip(chunk := pack_of(packed, "shards") / "features/c/0/0")
    assert not packed.verify(repair=True).ok
    with pytest.raises(DamagedStoreError, match=r"shard 1 .*--replace.*deleted data stays"):
        packed.forget(shard=8)
    assert chunk.exists()
    packed.ingest([original / f"{i}.parquet" for i in range(7)], changed="replace")
    assert packed.verify().damage == ()
    assert helpers.stored_rows(packed.location) == helpers.rows_of(*DAYS[:-1])
    assert not helpers.traces(packed.location, DAYS[-1]["p"])


def test_a_damaged_folder_is_not_packed(loose):
    loose.ingest(table(8))
    flip(chunk := next(Path(loose.location).glob("data/shards/*/features/c/0/0")))
    assert loose.clean().packed >= 17
    assert [Path(loose.location, damage.file) for damage in loose.verify().damage] == [chunk]


def test_verify_takes_no_folder_for_damaged_that_is_packed_meanwhile(loose, monkeypatch):
    read = LocalBackend.read

    def interrupted(backend, key):
        if key.endswith("features/zarr.json") and "/shards/" in key:
            monkeypatch.undo()
            assert Store(loose.location).clean().packed
        return read(backend, key)

    monkeypatch.setattr(LocalBackend, "read", interrupted)
    assert loose.verify().damage == ()


@pytest.mark.parametrize("kind", ["plain", "repeats", "gaps", "category"])
def test_a_small_state_stores_its_rows_once_and_gives_its_probe_back(tmp_path, monkeypatch, kind):
    frame = table(1, "a", 50)
    frame = {
        "plain": frame,
        "repeats": pd.concat([frame, frame[:9]]),
        "gaps": frame.assign(q=frame["q"].where(frame["p"] > 0)),
        "category": frame.assign(q=np.resize(["u", "v"], 50)),
    }[kind]
    seen = []
    monkeypatch.setattr(
        "lifestream.pipeline.moments.step.as_stored", lambda s: seen.append(s) or as_stored(s)
    )
    store = Store(tmp_path / "store", workers=1)
    store.ingest(frame, state_column="site")
    store.update()
    (path,) = (p for p in helpers.catalogue_of(store.location).folders() if "/moments/" in p)
    stored = Repository(store.location).load(path, StoredSummary)
    assert stored.probe is None or kind == "category"
    np.testing.assert_equal(vars(stored.restored().probe), vars(seen[0].probe))
