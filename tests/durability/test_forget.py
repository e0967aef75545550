import shutil
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lifestream import InputError, Store
from lifestream.pipeline.maintenance import rewriting
from lifestream.pipeline.records.tables import CALIBRATIONS, ERASURES, MOMENTS
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shard_reader import ShardReader
from lifestream_storage.format.shards import SHARDS
from tests.durability import helpers
from tests.durability.helpers import FEATURES, killed_after, saved, table, traces


def of_state(frames, state, keep=True):
    rows = pd.concat(frames.values())
    return rows[(rows["site"] == state) == keep]


def stored_moments(location, state):
    """The numbers in every stored summary of a state."""
    repository = Repository(str(location))
    cached = [p for p in repository.read()[MOMENTS].values() if p.state == state]
    folders = [repository.folder(record.folders["summary"]) for record in cached]
    return [x for f in folders for part in ("means", "scatter") for x in f[f"moments.{part}"].flat]


def test_rows_moments_samples_and_leftovers_leave_the_disk(store, frames, files, tmp_path):
    store.fit(1)
    store.ingest(saved(tmp_path, "late", late := table(4, "ce")))
    store.check()
    with killed_after(9):  # an ingest that never commits
        Store(store.location).ingest(saved(tmp_path, "lost", lost := table(5, "c")))
    rows = of_state(frames | {"late": late}, "c")[FEATURES]
    secrets = [*rows.to_numpy().flat, *lost["p"], *stored_moments(store.location, "c")]
    assert {path.parts[-6] for path in traces(store.location, rows)} >= {"shards", "moments"}
    assert traces(store.location, lost["p"])

    result = store.forget(state="c")

    assert not traces(store.location, secrets)
    assert (result.rows, result.removed, result.rewritten) == (120, (2,), (1, 4))
    assert not helpers.catalogue_of(store.location)[CALIBRATIONS]
    assert not helpers.unowned(store.location)
    assert store.verify().ok


def test_the_next_fit_equals_one_that_never_saw_the_state(store, frames, tmp_path):
    store.fit(1, states=["a", "b"])
    store.fit(1)
    assert store.forget(state="c", keep_models=True).stale_models == (2,)
    assert [version.stale for version in store.models()] == [(), ("state 'c', since forgotten",)]

    never = Store(tmp_path / "never")
    never.ingest(
        [f[f["site"] != "c"] for f in (frames["mixed"], frames["others"])], state_column="site"
    )
    after, expected = store.fit(), never.fit()
    assert (after.k, after.stale) == (expected.k, ())
    np.testing.assert_allclose(after.eigenvalues, expected.eigenvalues, rtol=1e-12)
    np.testing.assert_allclose(after.noise_floor, expected.noise_floor, rtol=1e-12)


def test_a_wide_basis_is_forgotten_too(tmp_path):
    rng, states = np.random.default_rng(0), np.resize(list("abc"), 90)
    X = rng.normal(size=(90, 4)) @ rng.normal(size=(4, 4100)) + rng.normal(size=(90, 4100))
    store, never = Store(tmp_path / "store"), Store(tmp_path / "never")
    store.ingest({"x": X, "site": states}, state_column="site")
    never.ingest({"x": X[states != "c"], "site": states[states != "c"]}, state_column="site")
    store.fit(2, rank=4)
    assert (store.verify().recomputed, store.verify().ok) == (3, True)
    store.forget(state="c")
    np.testing.assert_allclose(store.fit(2, rank=4).eigenvalues, never.fit(2, rank=4).eigenvalues)


def test_other_rows_keep_their_order_targets_times_and_sequences(tmp_path, dask_client):
    frame = table(1, "abc", labelled=True).assign(t=np.arange(60), unit=np.resize(list("uv"), 60))
    frame.loc[frame["site"] == "a", "y"] = "only in a"
    store = Store(tmp_path / "store", dask_client)
    store.ingest(frame, state_column="site", target="y", time_column="t", sequence_column="unit")
    store.forget(state="a")

    repository, left = Repository(store.location), frame[frame["site"] != "a"]
    (shard,) = repository.read()[SHARDS].values()
    (batch,) = ShardReader(repository, shard).batches()
    np.testing.assert_array_equal(batch.features, left[FEATURES])
    np.testing.assert_array_equal(batch.time, left["t"])
    for labels, column in ((batch.state, "site"), (batch.target, "y"), (batch.sequence, "unit")):
        assert [labels.names[code] for code in labels.codes] == list(left[column])
        assert set(labels.names) == set(left[column])
    assert (shard.number, shard.time_range, shard.forgotten) == (1, [1, 59], ["a"])
    assert store.verify().ok


def test_a_regime_is_forgotten_from_a_tagged_shard(tagged):
    store = tagged
    before = helpers.stored_rows(store.location)
    gone, kept = store.status().states

    store.forget(state=gone)

    assert set(helpers.stored_rows(store.location)) == {row for row in before if row[0] == kept}
    values = [value for state, value in before if state == gone]
    assert not traces(store.location, values)
    assert store.verify().ok


def test_a_state_is_forgotten_even_where_regimes_have_taken_its_place(tmp_path):
    store, rows = Store(tmp_path / "store"), table(1, "ab", 1200)
    rows["p"] += 8 * (np.arange(1200) // 30 % 2)
    store.ingest(rows, table(2, "a"), state_column="site")
    store.hmm.fit("p", 2)
    store.hmm.tag(overwrite=True)
    store.fit(1)
    store.ingest(table(3, "ac"))

    result = store.forget(state="a")

    assert (result.rows, result.removed, result.rewritten) == (690, (2,), (1, 3))
    assert (result.deleted_models, store.model().rows) == ((1,), 600)
    assert not traces(store.location, rows["p"][rows["site"] == "a"])
    assert store.verify().ok


def test_ingesting_the_same_files_brings_back_only_whole_shards(store, files):
    store.forget(state="c")
    assert [f.outcome for f in store.ingest(*files.values()).files] == [
        "duplicate",
        "added",
        "duplicate",
    ]
    (file,) = store.ingest(files["mixed"], changed="replace").files
    assert "brings back 'c'" in file.notes[0]
    assert store.status().states["c"].rows == 90


@pytest.mark.parametrize("step", ["state", "shard", "replace"])
def test_killed_at_any_point_it_is_finished_by_running_it_again(
    step, store, frames, files, tmp_path
):
    store.fit(1)
    corrected = table(9, "ab", 20)
    saved(tmp_path, "mixed", corrected)
    run, gone, left = {
        "state": (
            lambda s: s.forget(state="c"),
            of_state(frames, "c"),
            [of_state(frames, "c", False)],
        ),
        "shard": (
            lambda s: s.forget(shard=1),
            frames["mixed"],
            [frames["only_c"], frames["others"]],
        ),
        "replace": (
            lambda s: s.ingest(files["mixed"], changed="replace"),
            frames["mixed"],
            [corrected, frames["only_c"], frames["others"]],
        ),
    }[step]
    before, after = helpers.rows_of(*frames.values()), helpers.rows_of(*left)
    for operations in count():
        copy = shutil.copytree(store.location, tmp_path / str(operations))
        with killed_after(operations) as died:
            run(Store(copy, workers=1))
        assert helpers.stored_rows(copy) in (before, after)
        if helpers.stored_rows(copy) == before or helpers.catalogue_of(copy)[ERASURES]:
            run(Store(copy, workers=1))
        assert helpers.stored_rows(copy) == after
        assert not traces(copy, gone["p"])
        if not died:
            break
    assert operations > 10


def test_shards_that_arrive_meanwhile_are_caught_up_with(store, monkeypatch):
    rewrite, rewritten = rewriting._rewrite, []

    def busy(*arguments):
        if len(rewritten) < 12:  # more than the tries that a step has
            Store(store.location).ingest(table(100 + len(rewritten), "ac", 4))
        rewritten.append(arguments[-1][0].number)
        return rewrite(*arguments)

    monkeypatch.setattr(rewriting, "_rewrite", busy)
    assert store.forget(state="c").rewritten == tuple(rewritten) == (1, *range(4, 16))
    assert "c" not in store.status().states


def test_clean_finishes_a_forget_that_was_killed(store, frames):
    with killed_after(2):
        Store(store.location).forget(shard=2)
    assert traces(store.location, frames["only_c"]["p"])
    store.clean()
    assert not traces(store.location, frames["only_c"]["p"])


def test_replacing_marks_models_and_an_unchanged_file_does_not(store, frames, files, tmp_path):
    store.fit(1)
    store.ingest(*files.values(), changed="replace")
    assert store.model().stale == ()
    assert not helpers.unowned(store.location)

    store.ingest(saved(tmp_path, "others", new := table(7, "ad")), changed="replace")
    assert "others.parquet, since replaced" in store.model().stale[0]
    expected = helpers.eigenvalues_of(frames["mixed"], frames["only_c"], new)
    np.testing.assert_allclose(store.fit(1, shrinkage=0).eigenvalues, expected)


def test_replacing_files_that_were_renamed_in_rotation_loses_none(tmp_path):
    days, store = [table(i) for i in range(3)], Store(tmp_path / "store")
    store.ingest(saved(tmp_path, "1", days[0]), saved(tmp_path, "2", days[1]), state_column="site")
    store.ingest(saved(tmp_path, "1", days[1]), saved(tmp_path, "2", days[2]), changed="replace")
    assert helpers.stored_rows(store.location) == helpers.rows_of(*days[1:])


def test_a_store_can_be_emptied_and_filled_again(store, files):
    store.fit(1)
    for state in "abcd":
        store.forget(state=state)
    assert (store.status().rows, store.verify().ok) == (0, True)
    assert store.ingest(*files.values()).rows == 210


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--state", "C"], "There is no state 'C', only 'a', 'b', 'c', 'd'."),
        (["--shard", "9"], "There is no shard 9."),
        ([], "either --state or --shard"),
        (["--state", "a", "--shard", "1"], "either --state or --shard"),
    ],
)
def test_what_cannot_be_forgotten_is_refused(cli, store, arguments, message):
    commit = store.status().commit
    ran = cli("forget", store.location, *arguments)
    assert (ran.code, store.status().commit) == (2, commit)
    assert message in ran.err


def test_the_command_says_what_went_and_what_remains(cli, store, tmp_path):
    store.fit(1)
    ran = cli("forget", store.location, "--state", "c")
    assert "Forgot 90 rows" in ran.out
    assert "Deleted the models that learned from them: 1." in ran.out
    assert "Fitted model 2 without them" in ran.out
    assert "only_c.parquet" in ran.err
    ran = cli("forget", store.location, "--shard", 3, "--keep-models", "--json")
    assert (ran.json["removed"], ran.json["stale_models"]) == ([3], [2])
    assert "Models that learned from them: 2." in ran.err
    with pytest.raises(InputError, match="no store"):
        Store(tmp_path / "none").forget(shard=1)
    assert not Path(tmp_path / "none").exists()
