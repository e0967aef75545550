"""Harm to any stored file gives an error that names it, or the right result."""

import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from lifestream import DamagedStoreError, Store
from lifestream.core.states import Summary
from lifestream.pipeline.records.tables import MOMENTS
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shards import SHARDS
from tests.durability import helpers
from tests.durability.helpers import cut, delete, flip, saved, table

HARMS = [delete, cut, flip]


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """Rows and a summary, learned; rows that are checked; and rows that nothing has read yet."""
    folder = tmp_path_factory.mktemp("sound")
    store = Store(folder / "store", workers=1)
    store.ingest(saved(folder, "learned", table(1, "a")), state_column="site")
    store.ingest(saved(folder, "summarised", table(2, "b")), keep_rows=False)
    store.fit(1)
    store.ingest(saved(folder, "checked", table(3, "a")))
    store.check()
    store.ingest(saved(folder, "unread", table(4, "b")))
    return Path(store.location)


def results(location):
    store = Store(location, workers=1)
    rows = {state: found.rows for state, found in store.status().states.items()}
    scores = [state.score for state in store.check().states.values()]
    return rows, [*scores, *store.model().components.flat, *store.fit(1).eigenvalues]


def names_of(location):
    return [path.relative_to(location).as_posix() for path in helpers.files_of(location)]


def test_verify_names_every_file_that_is_deleted_cut_or_flipped(sound, tmp_path):
    copy = shutil.copytree(sound, tmp_path / "copy")
    assert Store(copy).verify().damage == ()
    # Folders are checked one by one, so each run harms a file in all of them, and one of the log.
    groups = {}
    for name in names_of(copy):
        groups.setdefault(name.partition(".zarr")[0] if ".zarr" in name else "log", []).append(name)
    for names in groups.values():
        names.sort(key=lambda name: name.count("/"))
    for turn in range(max(map(len, groups.values()))):
        harmed = {names[turn] for names in groups.values() if turn < len(names)}
        for harm in HARMS:
            for name in harmed:
                harm(copy / name)
            found = {damage.file for damage in Store(copy, workers=1).verify().damage}
            assert found == {n for n in harmed if harm is not delete or "copies/" not in n}
            for name in harmed:
                shutil.copy(sound / name, copy / name)


def test_no_harmed_file_changes_a_result(sound, tmp_path):
    rows, numbers = results(shutil.copytree(sound, tmp_path / "expected"))
    errors = set()
    # Only other Zarr readers use an array's own metadata, so one run can harm it all.
    unused = [name for name in names_of(sound) if name.count("/") == 4 and name.endswith(".json")]
    for i, name in enumerate(sorted(set(names_of(sound)) - set(unused[1:]))):
        copy = shutil.copytree(sound, tmp_path / "copy")
        for j, harmed in enumerate(unused if name in unused else [name]):
            HARMS[(i + j) % 3](copy / harmed)
        try:
            found = results(copy)
        except DamagedStoreError as error:
            message = str(error)
        else:
            message = None
            assert found == (rows, pytest.approx(numbers, rel=1e-9))
        if message:
            assert name in message
            assert "`lifestream " in message
            assert "shard " in message or name.split("/")[1] not in (
                "shards",
                "summaries",
                "moments",
            )
            errors.add(name.split("/")[1])
        shutil.rmtree(copy)
    assert errors >= {"shards", "summaries", "moments", "models", "calibrations"}


def folder_of(location, table_name, key=None):
    records = helpers.catalogue_of(location).tables[table_name]
    record = records[key] if key else next(iter(records.values()))
    return Path(location, next(iter(record["folders"].values())))


@pytest.mark.parametrize("harm", HARMS)
def test_a_damaged_shard_is_named_and_its_remedy_works(cli, store, frames, files, harm):
    chunk = folder_of(store.location, "shards", "1") / "features/c/0/0"
    harm(chunk)
    for command in (["fit"], ["forget", "--state", "c"], ["verify"], ["verify", "--repair"]):
        ran = cli(command[0], store.location, *command[1:])
        assert ran.code == 1
        assert str(chunk.relative_to(store.location)) in ran.out + ran.err
        assert f"shard 1 ({files['mixed']})" in ran.err
    remedy = shlex.split(
        cli("fit", store.location).err.split("`")[1].replace("STORE", store.location)
    )
    assert cli(*remedy[1:]).code == 0
    assert cli("verify", store.location).code == 0
    np.testing.assert_allclose(
        store.fit(1, shrinkage=0).eigenvalues, helpers.eigenvalues_of(*frames.values())
    )


def test_a_shard_that_is_gone_altogether_can_be_forgotten(cli, store):
    shutil.rmtree(folder_of(store.location, "shards", "1"))
    (damage,) = cli("verify", store.location, "--json").json["damage"]
    assert damage["shard"] == 1
    assert "`lifestream forget STORE --shard 1`" in damage["remedy"]
    assert cli("forget", store.location, "--shard", 1).code == 0
    assert cli("fit", store.location, "--json").json["rows"] == 120
    assert cli("verify", store.location).code == 0


def test_the_remedy_for_one_of_a_paths_shards_spares_the_others(store, tmp_path):
    store.ingest(saved(tmp_path, "others", table(8)), changed="add")
    flip(folder_of(store.location, "shards", "3") / "features/c/0/0")
    (damage,) = store.verify().damage
    assert "--replace" not in damage.remedy


def test_a_new_fit_replaces_a_damaged_model(cli, store):
    store.fit(1)
    flip(folder_of(store.location, "models") / "eigenvalues/c/0")
    ran = cli("check", store.location)
    assert ran.code == 1
    assert "of model 1," in ran.err
    assert cli("fit", store.location).code == cli("check", store.location).code == 0
    assert cli("verify", store.location).code == 1
    assert cli("verify", store.location, "--repair").code == cli("verify", store.location).code == 0
    assert "written off" in store.models()[0].notes[0]


def test_repair_drops_all_that_can_be_computed_again(sound, tmp_path):
    rows, numbers = results(shutil.copytree(sound, tmp_path / "expected"))
    copy = shutil.copytree(sound, tmp_path / "copy")
    for folder in copy.glob("data/*/*"):
        if folder.parent.name not in ("shards", "summaries", "models"):
            cut(folder / "zarr.json")
    delete(copy / "log/000000000002.json")
    flip(copy / "copies/000000000003.json")

    repaired = Store(copy).verify(repair=True)

    assert repaired.ok
    assert len(repaired.damage) > 5
    assert Store(copy).verify().damage == ()
    assert results(copy) == (rows, pytest.approx(numbers, rel=1e-9))
    assert len(Store(copy).history()["finding"]) == 2


def test_damaged_tags_are_dropped_and_assigned_again(tagged):
    before = helpers.stored_rows(tagged.location)
    tagged.fit(1)
    (tags,) = Path(tagged.location).glob("data/tags/*")
    flip(tags / "state/c/0")
    assert [(d.shard, d.repaired) for d in tagged.verify(repair=True).damage] == [(1, True)]
    assert not tagged.status().states
    tagged.hmm.tag()
    assert helpers.stored_rows(tagged.location) == before
    assert tagged.verify().ok


def test_a_sound_chunk_in_the_wrong_place_is_found_by_the_content_hash(store):
    chunks = [folder_of(store.location, "shards", n) / "features/c/0/0" for n in "23"]
    shutil.copy(*chunks)
    (damage,) = store.verify().damage
    assert (damage.shard, damage.problem) == (3, "does not hold the rows that were ingested")


def test_a_wrong_count_is_found(store):
    record = helpers.catalogue_of(store.location)[SHARDS][3]
    record = replace(record, states={"a": 31, "d": 29})
    Repository(store.location).commit(SHARDS.put(3, record))
    (damage,) = store.verify().damage
    assert (damage.shard, "as many rows" in damage.problem) == (3, True)


@pytest.mark.parametrize("part", ["means", "scatter"])
def test_wrong_moments_with_right_checksums_are_found(store, frames, part):
    store.update()
    repository = Repository(store.location)
    key, cached = next(iter(repository.read()[MOMENTS].items()))
    summary = repository.load(cached.folders["summary"], Summary)
    getattr(summary.moments, part)[0, 0] += 1e-5
    wrong = replace(cached, folders={"summary": repository.save("moments", summary)})
    repository.commit(MOMENTS.put(key, wrong))

    (damage,) = store.verify(repair=True).damage

    assert damage.problem == "does not match the rows"
    expected = helpers.eigenvalues_of(*frames.values())
    np.testing.assert_allclose(store.fit(1, shrinkage=0).eigenvalues, expected, rtol=1e-10)


@pytest.mark.parametrize(("dtype", "offset"), [("float32", 1e3), ("float64", 1e9)])
def test_rounding_is_not_taken_for_damage(tmp_path, dask_client, dtype, offset):
    rng = np.random.default_rng(0)
    store = Store(tmp_path / "store", precision=dtype)
    for _ in range(3):
        X = (offset + rng.normal(size=(3000, 6)) * [1, 1e-2, 1e3, 0, 1, 1]).astype(dtype)
        rows = {"x": X, "site": rng.integers(2, size=3000), "y": rng.geometric(0.6, 3000)}
        store.ingest(rows, state_column="site", target="y")
        store.update()
    found = Store(store.location, dask_client).verify()
    assert (found.recomputed, found.damage) == (2, ())
    json.dumps(found.to_dict())
