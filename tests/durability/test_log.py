import json
import shutil
from pathlib import Path

import pytest

from lifestream import DamagedStoreError, Store, StoreError
from lifestream_storage.backends.local import LocalBackend
from lifestream_storage.format import documents
from lifestream_storage.format.catalogue import Folders, Table
from lifestream_storage.format.repository import Repository
from tests.durability import helpers
from tests.durability.helpers import cut, delete, flip, table

COMMITS = 100
NOTES = Table("notes", int, Folders, registered=False)


@pytest.fixture
def long(tmp_path):
    repository = Repository(str(tmp_path / "long"))
    for _ in range(COMMITS):
        repository.commit(lambda now: now.appended(NOTES, Folders()))
    return Path(repository.location)


def notes(location):
    return list(helpers.catalogue_of(location)[NOTES])


def test_the_log_outlives_any_one_of_its_files(long):
    expected = notes(long)
    assert len(expected) == COMMITS
    assert [path.stem[-2:] for path in helpers.files_of(long / "checkpoints")] == ["64", "96"]
    for path in helpers.files_of(long):
        data = path.read_bytes()
        for harm in (flip, cut, delete):
            harm(path)
            assert notes(long) == expected
        path.write_bytes(data)


@pytest.mark.parametrize("name", ["log/005", "log/070", "log/100", "copies/100", "checkpoints/096"])
def test_repair_mends_the_log(long, name):
    name = name.replace("/", "/000000000") + ".json"
    cut(long / name)
    assert [damage.file for damage in Store(long).verify(repair=True).damage] == [name]
    assert Store(long).verify().damage == ()
    assert len(notes(long)) == COMMITS


def test_a_lost_commit_never_passes_for_an_empty_one(long):
    delete(long / "log/000000000005.json")
    Store(long).verify(repair=True)
    shutil.rmtree(long / "checkpoints")
    with pytest.raises(DamagedStoreError, match=r"log/000000000005\.json was lost"):
        notes(long)


def test_a_commit_lost_with_its_copy_is_an_error(long):
    for folder in ("log", "copies"):
        delete(long / folder / "000000000098.json")
    with pytest.raises(DamagedStoreError, match=r"log/000000000098\.json is missing.*backup"):
        notes(long)


def add_notes(location, count):
    repository = Repository(str(location))
    for _ in range(count):
        repository.commit(lambda now: now.appended(NOTES, Folders()))


@pytest.fixture
def archived(long):
    add_notes(long, 100)
    Store(long).clean()
    assert [path.name for path in helpers.files_of(long / "archives")] == ["000000000128.json.gz"]
    assert len(helpers.files_of(long / "log")) == 200 - 128
    return long


def test_archives_hold_the_whole_history(archived):
    assert Store(archived).verify().damage == ()
    shutil.rmtree(archived / "checkpoints")
    assert len(notes(archived)) == 200


@pytest.mark.parametrize("harm", [flip, cut, delete])
def test_a_damaged_archive_loses_only_history(archived, harm):
    harm(archived / (name := "archives/000000000128.json.gz"))
    assert len(notes(archived)) == 200
    assert [damage.file for damage in Store(archived).verify(repair=True).damage] == [name]
    assert Store(archived).verify().damage == ()
    add_notes(archived, 130)
    Store(archived).clean()
    assert len(helpers.files_of(archived / "archives")) == 2
    assert len(notes(archived)) == 330


@pytest.mark.parametrize("paused", ["before", "after"])
def test_a_commit_counts_once_if_its_number_is_archived_meanwhile(long, monkeypatch, paused):
    slow, reader, create = Repository(str(long)), Repository(str(long)), LocalBackend.create
    reader.read()

    def pausing(backend, key, data):
        monkeypatch.undo()
        won = paused == "after" and create(backend, key, data)
        add_notes(long, 100)
        Store(long).clean()
        won = won or create(backend, key, data)
        assert won  # even if the number was another's, since its name is free again
        shutil.rmtree(long / "checkpoints")  # so that the reader goes through every commit
        assert "slow" not in reader.read().tables or paused == "after"
        return won

    monkeypatch.setattr(LocalBackend, "create", pausing)
    slow.commit(lambda now: now.appended(Table("slow", int, Folders, registered=False), Folders()))
    for catalogue in reader.read(), slow.read(), helpers.catalogue_of(long):
        assert (len(catalogue.tables["slow"]), len(catalogue[NOTES])) == (1, 200)


@pytest.mark.parametrize("operations", [0, 1, 60])
def test_archiving_survives_a_kill(long, operations):
    add_notes(long, 100)
    with helpers.killed_after(operations) as died:
        Store(long).clean()
    assert died
    assert Store(long).verify().damage == ()
    Store(long).clean()
    assert (len(notes(long)), len(helpers.files_of(long / "log"))) == (200, 200 - 128)


def test_an_open_store_notices_that_it_was_begun_again(store):
    assert store.status().rows == 210
    shutil.rmtree(store.location)
    for seed in range(4):
        Store(store.location).ingest(table(seed, "xy", 10), state_column="site")
    assert {name: s.rows for name, s in store.status().states.items()} == {"x": 20, "y": 20}


@pytest.mark.parametrize("command", ["status", "fit", "verify", "clean"])
def test_a_newer_format_is_refused_and_left_alone(cli, store, monkeypatch, command):
    with monkeypatch.context() as newer:
        newer.setattr(documents, "FORMAT", 99)
        store.ingest(table(9))
    before = helpers.files_of(store.location)
    ran = cli(command, store.location)
    assert ran.code == 1
    assert "store format 99" in ran.err
    assert "Upgrade lifestream" in ran.err
    assert helpers.files_of(store.location) == before


def test_a_newer_folder_is_refused_and_not_taken_for_damage(store):
    store.update()
    path = next(Path(store.location).glob("data/moments/*/zarr.json"))
    group = json.loads(path.read_bytes())
    del group["attributes"]["lifestream"]["checksum"]
    group["attributes"]["lifestream"] = documents.with_checksum(
        group["attributes"]["lifestream"] | {"format": 99}
    )
    path.write_text(json.dumps(group))
    with pytest.raises(StoreError, match="store format 99"):
        store.verify(repair=True)
