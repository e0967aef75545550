"""Files that are corrected, grow or overlap: each row is counted once, and none is lost."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lifestream import DamagedStoreError, InputError, Store
from lifestream.pipeline.records.tables import ROW_INDEX, ROW_KEYS
from lifestream_storage.backends.local import LocalBackend
from lifestream_storage.format import row_keys
from tests.durability import helpers
from tests.durability.helpers import FEATURES, saved, table
from tests.fixtures import make_store

V1 = Path(__file__).parents[1] / "fixtures/v1"
either_way = pytest.mark.parametrize("keep_rows", [True, False])


@pytest.fixture
def empty(tmp_path):
    return Store(tmp_path / "store", workers=1)


def outcome(store, source, **options):
    return store.ingest(source, state_column="site", errors="report", **options).files[0]


def test_replace_takes_only_the_last_delivery_and_says_so(cli, empty, tmp_path):
    days = [table(day) for day in range(5)]
    for day in days[:3]:
        outcome(empty, path := saved(tmp_path, "latest", day), changed="add")
    saved(tmp_path, "latest", days[3])
    assert "as shard 3" in outcome(empty, path).message
    ran = cli("ingest", empty.location, path, "--replace", "--json").json["files"][0]
    assert (ran["replaced"], ran["message"]) == (
        [3],
        "deleted its last delivery of 60 rows: shard 3",
    )
    assert helpers.stored_rows(empty.location) == helpers.rows_of(*days[:2], days[3])

    empty.forget(shard=4)  # the day before does not thereby become the last delivery
    assert outcome(empty, saved(tmp_path, "latest", days[4]), changed="replace").replaced == ()
    assert helpers.stored_rows(empty.location) == helpers.rows_of(*days[:2], days[4])


@either_way
@pytest.mark.parametrize("changed", ["refuse", "add", "replace"])
def test_a_grown_file_adds_only_its_new_rows(empty, tmp_path, changed, keep_rows):
    rows, path = table(1, rows=300), tmp_path / "log.csv"
    rows.loc[[5, 250], "q"] = np.nan
    options, found = {"changed": changed, "keep_rows": keep_rows, "drop_nonfinite": True}, []
    for stop in 100, 101, 300, 300:
        rows[:stop].to_csv(path, index=False)
        found.append(outcome(empty, path, **options))
    assert [(f.rows, f.dropped) for f in found] == [(99, 1), (1, 0), (198, 1), (0, 0)]
    assert (
        outcome(empty, shutil.copy(path, tmp_path / "copy.csv"), **options).outcome == "duplicate"
    )
    expected = helpers.eigenvalues_of(rows.dropna())
    np.testing.assert_allclose(empty.fit(1, shrinkage=0).eigenvalues, expected)
    assert empty.verify().ok

    rows.loc[0, "p"] += 1
    rows.to_csv(path, index=False)
    assert outcome(empty, path, **options | {"changed": "replace"}).replaced == (1, 2, 3)


@pytest.mark.parametrize("changed", ["refuse", "replace"])
def test_appended_rows_are_judged_alone_and_lift_no_hold(empty, tmp_path, changed):
    def appended(*parts):
        outcome(empty, saved(tmp_path, "log", pd.concat(parts)), changed=changed)
        return empty.check().states["a"]

    outcome(empty, table(0, "abcdefghij", 20_000))
    empty.fit(2)
    calm, shifted = table(1, "a", 49_000), table(2, "a", 1000)
    shifted["p"] += 2
    assert appended(calm).verdict != "drift"
    found = appended(calm, shifted)
    assert (found.verdict, found.rows) == ("drift", 1000)
    appended(calm, shifted, table(3, "a", 49_000))
    assert empty.status().states["a"].drifted == 1000


def test_growth_does_not_bring_forgotten_rows_back(empty, tmp_path):
    parts = [table(1, "abc"), table(2, "c"), table(3, "ab")]
    for count in 1, 2:
        outcome(empty, saved(tmp_path, "log", pd.concat(parts[:count])))
    empty.forget(state="c")
    assert outcome(empty, saved(tmp_path, "log", pd.concat(parts)), changed="replace").rows == 60
    assert set(empty.status().states) == {"a", "b"}

    for number in 1, 3:
        empty.forget(shard=number)
    file = outcome(empty, path := saved(tmp_path, "log", pd.concat([*parts, table(4)])))
    assert (file.rows, "stay forgotten" in file.message) == (60, True)
    assert outcome(empty, path, changed="replace").rows == 240


def test_a_damaged_part_of_a_grown_file_is_mended_by_its_remedy(empty, tmp_path):
    for count in 1, 2:
        path = saved(tmp_path, "log", rows := pd.concat([table(1), table(2)][:count]))
        outcome(empty, path)
    folder = helpers.catalogue_of(empty.location).tables["shards"]["1"]["folders"]["rows"]
    helpers.flip(Path(empty.location, folder, "features/c/0/0"))
    assert "--shard 1`, and then store its file afresh" in empty.verify().damage[0].remedy
    empty.forget(shard=1)
    outcome(empty, path, changed="replace")
    assert helpers.stored_rows(empty.location) == helpers.rows_of(rows)


@either_way
def test_sorted_and_rounded_copies_and_a_re_export_count_once(empty, keep_rows):
    rows = table(1, "abc", 600)
    outcome(empty, rows, keep_rows=keep_rows)
    for copy in rows.sort_values("q"), rows.astype(dict.fromkeys(FEATURES, "float32")):
        assert outcome(empty, copy, keep_rows=keep_rows).outcome == "duplicate"
    empty.forget(state="c")
    left = rows[rows["site"] != "c"]
    for export in left, left[::-1], rows[::-1]:
        assert outcome(empty, export, keep_rows=keep_rows).rows == 0
    assert outcome(empty, rows[rows["site"] == "c"]).rows == 200  # no key of theirs was left


@either_way
@pytest.mark.parametrize(
    ("stored", "new", "shared"),
    [(100, 100, 5), (20_000, 20_000, 1000), (50_000, 60, 3), (1000, 40_000, 1000)],
)
def test_an_overlap_of_5_percent_is_refused_with_its_shard(empty, keep_rows, stored, new, shared):
    outcome(empty, table(0), keep_rows=keep_rows)
    outcome(empty, old := table(1, rows=stored), keep_rows=keep_rows)
    export = pd.concat([old.sample(shared, random_state=0), table(2, rows=new - shared)])
    file = outcome(empty, export := export.sample(frac=1, random_state=0).assign(site="z"))
    assert file.outcome == "refused"
    assert "already in shard 2." in file.message
    assert "forget STORE --shard 2" in file.message
    assert "count twice" in outcome(empty, export, allow_duplicate=True).notes[0]


def test_an_overlap_is_summed_over_shards_and_seen_within_one_call(empty, tmp_path):
    parts = [table(seed, rows=500) for seed in range(12)]
    export = pd.concat([*(part[:10] for part in parts), table(99, rows=880)])
    files = [saved(tmp_path, f"{i:02}", part) for i, part in enumerate([*parts, export])]
    found = empty.ingest(files, state_column="site", errors="report")
    assert [file.source for file in found.refused] == [str(files[-1])]
    assert outcome(empty, files[-1]).outcome == "refused"  # now by the merged keys
    assert helpers.catalogue_of(empty.location)[ROW_INDEX]
    assert "count twice" in outcome(empty, pd.concat([parts[0][:10], table(98, rows=990)])).notes[0]


def test_a_shard_with_more_rows_than_keys_is_still_compared(empty, monkeypatch):
    monkeypatch.setattr(row_keys, "MOST_KEYS", 2000)
    outcome(empty, old := table(1, rows=20_000))
    assert helpers.catalogue_of(empty.location)[ROW_KEYS][1].size == 2000
    assert outcome(empty, pd.concat([old[:200], table(2, rows=3800)])).outcome == "refused"


def test_damaged_keys_are_made_again_from_the_rows_or_the_file(empty, tmp_path):
    outcome(empty, table(1))
    outcome(empty, path := saved(tmp_path, "moments", table(2)), keep_rows=False)
    for chunk in Path(empty.location).glob("data/keys/*/key/c/0"):
        helpers.flip(chunk)
    with pytest.raises(DamagedStoreError, match=r"row keys of shard 1.*verify --repair"):
        outcome(empty, table(3))
    assert empty.verify(repair=True).ok
    outcome(empty, path, keep_rows=False, changed="replace")
    assert [outcome(empty, table(seed)[:30]).outcome for seed in (1, 2)] == ["refused"] * 2


def coarse(kind, seed, rows):
    rng, site = np.random.default_rng(seed), np.resize(list("ab"), rows)
    if kind == "prototypes":
        X = np.random.default_rng(0).normal(size=(2000, 3))[rng.integers(2000, size=rows)]
    elif kind == "counts":
        X = rng.poisson(rng.exponential(3, (rows, 1)), (rows, 3))
    elif kind == "daylight":
        X = rng.normal(size=(rows, 3)) * (np.arange(rows) % 24 < 12)[:, None]
        site = f"site {seed}"
    else:
        X = rng.integers(kind, size=(rows, 3))
    return pd.DataFrame(X.astype(float), columns=FEATURES).assign(site=site, t=np.arange(rows))


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("kind", [2, 10, 30, "prototypes", "counts", "daylight"])
def test_tables_with_few_distinct_rows_are_not_taken_for_overlaps(empty, kind, timed):
    sizes, role = [3000, 40, 300, 3000, 40, 300, 40], "time_column" if timed else "exclude"
    frames = [coarse(kind, seed, rows) for seed, rows in enumerate(sizes, 1)]
    found = empty.ingest(frames, state_column="site", **{role: "t"})
    assert [(file.rows, file.notes) for file in found.files] == [(rows, ()) for rows in sizes]
    assert outcome(empty, frames[0].sort_values("p")).outcome == "duplicate"


def shop(number, target, timed=False):
    """The same weather in every shop, with the shop's own sales."""
    weather = pd.DataFrame(np.random.default_rng(0).normal(size=(1500, 3)), columns=FEATURES)
    sales = weather["p"] + np.random.default_rng(number).normal(scale=0.1, size=1500)
    rows = weather.assign(site=f"shop {number}", y=sales if target == "numeric" else sales > 0)
    return rows.assign(t=np.arange(1500)) if timed else rows


@pytest.mark.parametrize(("timed", "keep_rows"), [(False, False), (True, True)])
@pytest.mark.parametrize("target", ["numeric", "class"])
def test_rows_with_other_states_and_targets_are_other_rows(empty, target, timed, keep_rows):
    options = {"target": "y", "time_column": "t" if timed else None, "keep_rows": keep_rows}
    shops = [shop(number, target, timed) for number in range(1, 12)]
    unlabelled = [rows.drop(columns="y") for rows in shops[9:]]
    inputs = [*shops[:8], shops[8][:700], *unlabelled]
    files = empty.ingest(inputs, state_column="site", **options).files
    assert [(file.rows, file.notes) for file in files] == [(len(rows), ()) for rows in inputs]

    assert outcome(empty, shops[1][::-1], **options).outcome == "duplicate"
    copies = {3: shops[2].assign(site="z"), 10: shops[9], 4: shops[3].drop(columns="y")}
    if keep_rows:
        assert outcome(empty, copies.pop(10), **options).labels.added == 1500
        assert outcome(empty, copies.pop(4), **options).outcome == "duplicate"
    for holder, rows in copies.items():
        assert f"same rows as shard {holder}," in outcome(empty, rows, **options).message
        assert f"already in shard {holder}." in outcome(empty, rows[:300], **options).message


def test_an_overlap_shows_among_shops_that_share_a_file(empty):
    rows = pd.concat([shop(number, "numeric", timed=True) for number in range(1, 5)])
    outcome(empty, rows[(rows["t"] < 900) & (rows["site"] < "shop 4")], target="y", time_column="t")
    assert outcome(empty, rows[rows["t"] >= 800]).outcome == "refused"
    assert outcome(empty, rows[(rows["t"] >= 900) | (rows["site"] == "shop 4")]).rows == 3300


@pytest.mark.parametrize("kind", ["counts", "scaled counts", "stuck"])
def test_files_that_could_be_equal_by_chance_all_count(empty, tmp_path, kind):
    counts = np.random.default_rng(0).poisson(0.1, (60, 3, 3))
    stuck = np.broadcast_to([21.34876, 0.918273, 1013.257], (6, 200, 3))
    blocks = {"counts": counts, "scaled counts": np.log1p(counts), "stuck": stuck}[kind]
    tables = [pd.DataFrame(block, columns=FEATURES) for block in blocks]
    paths = [
        saved(tmp_path, f"{i:02}", rows.assign(site="ab"[i % 2])) for i, rows in enumerate(tables)
    ]
    first, again = (empty.ingest(paths, state_column="site") for _ in range(2))
    assert (first.rows, again.rows) == (blocks[..., 0].size, 0)
    assert any("could be chance" in note for file in first.files for note in file.notes)


def test_a_copy_is_known_by_its_digits_or_its_times_however_small(empty, tmp_path):
    for rows in table(1, rows=3), table(2, rows=2):
        assert [outcome(empty, rows).outcome for _ in range(2)] == ["added", "duplicate"]
    timed = Store(tmp_path / "timed", workers=1)
    stuck = pd.DataFrame(1.0, range(3), FEATURES).assign(site="a", t=range(3))
    inputs = [stuck, stuck, stuck.assign(site="b"), stuck.assign(t=range(3, 6))]
    assert [outcome(timed, rows, time_column="t").rows for rows in inputs] == [3, 0, 3, 3]


def test_times_show_an_overlap_among_coarse_values(empty):
    rows = coarse(10, 1, 4000)
    outcome(empty, rows[:2000], time_column="t")
    assert outcome(empty, rows[1900:3900]).outcome == "refused"
    assert outcome(empty, rows[2000:]).rows == 2000


def test_an_ingest_reads_no_more_of_a_larger_store(empty, monkeypatch):
    read, original = [], LocalBackend.read_into
    monkeypatch.setattr(
        LocalBackend,
        "read_into",
        lambda self, key, *to: read.append(key) or original(self, key, *to),
    )
    chunks = []
    for count in 7, 56:
        frames = [table(1000 * count + seed, rows=2000) for seed in range(count)]
        empty.ingest(frames, state_column="site")
        outcome(empty, table(count))  # merges what is due
        read.clear()
        outcome(empty, table(count + 1, rows=20_000))
        assert all(key.startswith("data/keys/") for key in read)
        chunks.append(len(read))
    assert 0 < max(chunks) < 16  # for 8 shards and for 66
    assert outcome(empty, frames[3][:100]).outcome == "refused"


def test_keys_are_found_across_pages_and_merges(tmp_path, monkeypatch):
    monkeypatch.setattr(row_keys, "_PAGE", 16)
    rng, repository = np.random.default_rng(0), helpers.repository.Repository(str(tmp_path))
    hashes = rng.integers(2**48, size=900, dtype=np.uint64) << np.uint64(16)
    parts = [np.sort(rng.choice(hashes, size, replace=False)) for size in (1, 50, 700, 800)]
    readers = [row_keys.KeyReader(repository, row_keys.write_keys(repository, [p])) for p in parts]
    blocks = list(row_keys.merged(readers, np.arange(4, dtype=np.uint64)[:, None]))
    whole = row_keys.KeyReader(repository, row_keys.write_keys(repository, blocks))
    expected = np.sort(np.concatenate([part + np.uint64(i) for i, part in enumerate(parts)]))
    assert len(blocks) > 1
    np.testing.assert_array_equal(whole.array.read(), expected)
    wanted = expected[np.isin(expected & ~row_keys.LABEL, hashes[:40])]
    np.testing.assert_array_equal(np.sort(whole.matching(np.sort(hashes[:40]))), wanted)


def test_a_store_of_the_release_knows_its_rows_and_its_files(tmp_path):
    store = Store(shutil.copytree(V1 / "store", tmp_path / "store"))
    assert store.ingest(make_store.table(3, ["a/b"])[::-1]).rows == 0
    with pytest.raises(InputError, match=r"already in shard \d \(/data/new"):
        store.ingest(make_store.table(5, ["Zürich"], 1200)[:100])
    last = helpers.catalogue_of(store.location).tables["deliveries"]
    assert (last["/data/corrected.parquet"]["rows"], last["/data/mixed.parquet"]["rows"]) == (
        120,
        0,
    )
    assert store.verify().ok
