"""However rows reach a store, its triples are those of the series in order."""

import shutil

import numpy as np
import pandas as pd
import pytest

from lifestream import NonparametricHMM, Store
from lifestream.hmm.cells import PILOT_ROWS
from lifestream.pipeline.hmm import statistic, timeline
from lifestream.pipeline.records.tables import HMM_MODELS, HMM_STATISTICS
from tests.hmm.oracles import count_by_hand, triples
from tests.hmm.stores import catalogue_of, machine, opened, saved, stored_triples

FRAME, _ = machine(600)
X = FRAME["x"].to_numpy()
SPECTRAL = ("--column", "x", "--method", "spectral", "-n", 3)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def fit(cli, store):
    def run(frames, *ingest, options=()):
        paths = saved(store.parent, *frames)
        assert cli("ingest", store, *paths, *(ingest or ["--no-state"])).code == 0
        return cli("hmm", "fit", store, *SPECTRAL, *options, "--json")

    return run


@pytest.fixture
def short_spans(monkeypatch):
    monkeypatch.setattr(timeline, "SPAN_ROWS", 70)


def assert_counts(store, runs):
    counts = stored_triples(store)
    assert np.array_equal(triples(counts), count_by_hand(counts.cells, runs))


def parts(frame, *cuts):
    return [frame.iloc[rows] for rows in np.split(np.arange(len(frame)), cuts)]


def test_files_without_times_follow_on_in_the_order_given(cli, store, short_spans):
    one, two, three, four, five = saved(store.parent, *parts(FRAME, 1, 2, 4, 300))
    cli("ingest", store, five, one, "--no-state")
    cli("ingest", store, three, two, four, "--no-state")
    assert cli("hmm", "fit", store, *SPECTRAL, "--json").json["triples"] == 598
    assert_counts(store, [np.r_[X[300:], X[:1], X[2:4], X[1:2], X[4:300]]])


def test_times_order_files_and_rows_and_show_the_gaps(fit, store):
    minutes = np.arange(600) + 5 * (np.arange(600) >= 100) + 2 * (np.arange(600) >= 400)
    frame = FRAME.assign(t=pd.Timestamp("2024") + pd.to_timedelta(minutes, "min"))
    files = [part.sample(frac=1, random_state=0) for part in parts(frame, 250, 251, 400)[::-1]]
    found = fit(files, "--no-state", "--time-column", "t").json
    assert (found["gaps"], found["triples"]) == (2, 594)
    assert "sorted by time" in found["notes"][0]
    assert_counts(store, np.split(X, [100, 400]))


def test_the_longest_step_is_in_seconds_and_is_remembered(cli, fit, store):
    days = pd.bdate_range("2020", periods=600)
    found = fit([FRAME.assign(t=days)], "--no-state", "--time-column", "t").json
    assert "--max-gap" in found["notes"][0]
    assert cli("hmm", "fit", store, *SPECTRAL, "--max-gap", 3 * 86400, "--json").json["gaps"] == 0
    assert cli("hmm", "fit", store, *SPECTRAL, "--json").json["gaps"] == 0
    assert_counts(store, [X])


@pytest.mark.parametrize(
    ("ingest", "options"),
    [
        (["--no-state", "--sequence-column", "unit"], []),
        (["--state-column", "unit"], ["--sequence-from", "state"]),
    ],
)
def test_interleaved_sequences_are_joined_across_files(fit, store, short_spans, ingest, options):
    frame = FRAME.assign(unit=np.tile(["a", "b", "c"], 200), t=np.arange(600) // 3)
    found = fit(parts(frame, 200, 202), *ingest, "--time-column", "t", options=options).json
    assert found["sequences"] == 3
    assert_counts(store, [X[0::3], X[1::3], X[2::3]])


def test_each_file_can_be_its_own_sequence(fit, store):
    fit(parts(FRAME, 250), options=["--sequence-from", "file"])
    assert_counts(store, [X[:250], X[250:]])


def test_repeated_times_keep_file_order_and_overlapping_files_stay_apart(fit, store):
    frame = FRAME.assign(t=np.arange(600) % 300 // 2)
    notes = " ".join(fit(parts(frame, 300), "--no-state", "--time-column", "t").json["notes"])
    assert "300 rows repeat a time" in notes
    assert "overlap in time" in notes
    assert_counts(store, [X[:300], X[300:]])


def test_a_long_file_may_run_backwards(fit, store, short_spans):
    fit([FRAME.assign(t=np.arange(600))[::-1]], "--no-state", "--time-column", "t")
    assert_counts(store, [X])


def test_a_long_shuffled_file_is_refused(fit, short_spans):
    frame = FRAME.assign(t=np.arange(600)).sample(frac=1, random_state=0)
    ran = fit([frame], "--no-state", "--time-column", "t")
    assert (ran.code, "Sort the file by time" in ran.err) == (2, True)


def test_dropped_rows_are_gaps_in_time(fit, store):
    frame = FRAME.assign(t=np.arange(600), x=np.where(np.arange(600) == 50, np.nan, X))
    fit([frame], "--no-state", "--time-column", "t", "--drop-nonfinite")
    assert_counts(store, [X[:50], X[51:]])


def test_dropped_rows_without_times_are_reported(fit):
    frame = FRAME.assign(x=np.where(np.arange(600) == 50, np.nan, X))
    assert "taken as consecutive" in fit([frame], "--no-state", "--drop-nonfinite").json["notes"][0]


def test_too_many_segments_are_refused(fit, monkeypatch):
    monkeypatch.setattr(statistic, "MAX_SEGMENTS", 50)
    ran = fit([FRAME.assign(id=np.arange(600) // 5)], "--no-state", "--sequence-column", "id")
    assert (ran.code, "coarser --sequence-column" in ran.err) == (2, True)


def test_a_small_store_gives_the_estimators_model_however_it_grew(store):
    steps = Store(store)
    for part in parts(FRAME, 200):
        steps.ingest(part, no_state=True)
        fitted = steps.hmm.fit("x", 3)
    np.testing.assert_allclose(fitted.transitions, NonparametricHMM(3).fit(X).transmat_, atol=1e-9)


def test_an_update_counts_only_the_new_shard_wherever_it_falls_in_time(cli, fit, store):
    frame, _ = machine(PILOT_ROWS + 900)
    frame["t"] = frame.index
    frame.loc[500:900, "x"] *= 3
    early, middle, late = parts(frame, 500, 1400)
    assert fit([early, late], "--no-state", "--time-column", "t").json["gaps"] == 1
    before = stored_triples(store)
    cli("ingest", store, *saved(store.parent, middle, name="later"), "--no-state")
    found = cli("hmm", "fit", store, *SPECTRAL, "--json").json
    assert (found["rows_counted"], found["gaps"]) == (900, 0)
    assert stored_triples(store).cells == before.cells
    assert_counts(store, [frame["x"].to_numpy()])

    assert cli("hmm", "fit", store, *SPECTRAL, "--recount", "--json").json["rows_counted"] == len(
        frame
    )
    assert stored_triples(store).cells.edges[-1] > before.cells.edges[-1]


def test_a_cluster_counts_and_refines_as_threads_do(store, dask_client):
    frame, _ = machine(120_000)
    Store(store).ingest(*parts(frame, 30_000, 60_000, 90_000), no_state=True)
    there = Store(store, dask_client).hmm.fit("x", 3, refine=1)
    assert_counts(store, [frame["x"].to_numpy()])
    here = Store(store).hmm.fit("x", 3, refine=1)
    np.testing.assert_allclose(there.transitions, here.transitions, atol=1e-4)
    np.testing.assert_allclose([regime.duration for regime in there.regimes], 40, rtol=0.1)


def test_a_replaced_file_keeps_its_place_and_leaves_no_trace(cli, fit, store):
    first, second, third = parts(FRAME, 200, 400)
    fit([first, second + 1000, third])
    old = catalogue_of(store)
    second.to_parquet(store.parent / "part1.parquet", index=False)
    assert cli("ingest", store, store.parent / "part1.parquet", "--no-state", "--replace").code == 0

    new = catalogue_of(store)
    assert old[HMM_STATISTICS]["x"].folders["statistic"] not in new.folders()
    assert old[HMM_MODELS]["x"].folders["sample"] not in new.folders()
    assert "have been removed" in cli("hmm", "check", store).err
    assert cli("hmm", "fit", store, *SPECTRAL).err == ""
    assert stored_triples(store).cells.edges[-1] < 100
    assert_counts(store, [X])


def test_forgetting_a_later_shard_spares_the_statistic_and_the_model(cli, fit, store):
    fit([FRAME])
    before = catalogue_of(store)
    cli("ingest", store, *saved(store.parent, FRAME + 1, name="later"), "--no-state")
    assert cli("forget", store, "--shard", 2).code == 0
    for table in ("hmm_statistics", "hmm_models"):
        assert catalogue_of(store).tables.get(table) == before.tables.get(table)


def test_a_forgotten_state_leaves_the_disk_and_the_next_fit(cli, fit, store):
    site = np.where(np.arange(600) // 100 == 2, "b", "a")
    fit([FRAME.assign(site=site, t=np.arange(600))], "--state-column", "site", "--time-column", "t")
    assert cli("forget", store, "--state", "b", "--keep-models").code == 0
    assert not list(store.glob("data/triples/*/*"))
    assert len(list(store.glob("data/hmm/*/zarr.json"))) == 1
    assert cli("hmm", "fit", store, *SPECTRAL).code == 0
    assert_counts(store, [X[:200], X[300:]])


def test_every_folder_opens_with_xarray_and_damage_is_named(cli, fit, store):
    fit([FRAME])
    catalogue = catalogue_of(store)
    folder = catalogue[HMM_STATISTICS]["x"].folders["statistic"]
    assert int(opened(store, folder)["inside.count"].sum()) == 598
    for path in catalogue[HMM_MODELS]["x"].folders.values():
        assert opened(store, path).load().sizes
    shutil.rmtree(store / folder / "inside.count")
    ran = cli("hmm", "fit", store, *SPECTRAL)
    assert (ran.code, folder in ran.err) == (1, True)
    assert cli("hmm", "fit", store, *SPECTRAL, "--recount").code == 0
