"""The report's figures on columns, alignment and scores, against the rows themselves."""

import numpy as np
import pandas as pd
import pytest

from lifestream import LIFE, Store, plots
from tests.report.stores import figures, sites, words

NAMES = [f"run{i}" for i in range(6, 13)]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder, table = tmp_path_factory.mktemp("states"), sites(NAMES)
    table.loc[table.site == "run12", "c4"] = 9.0
    table.loc[(table.site == "run6") & (table.index % 5 == 0), "c3"] = np.nan
    learning, store = table[table.site.isin(NAMES[:5])], Store(folder / "store")
    store.ingest(learning, state_column="site", target="y")
    store.fit()
    store.ingest(table.drop(learning.index))
    store.check()
    written = store.report(page := folder / "report.html")
    return store, table, learning, page, written


def test_a_cell_is_a_states_shift_in_the_learning_rows_deviations(made):
    store, table, learning, page, _ = made
    chart = figures(page)["columns"]
    columns = [name.strip() for name in chart["layout"]["yaxis"]["ticktext"]]
    states = [name for axis in ("xaxis", "xaxis2") for name in chart["layout"][axis]["ticktext"]]
    assert (columns[0], states) == ("c4", NAMES)
    assert list(store.status().states) == NAMES
    filled = table.fillna(learning[columns].mean())
    pool = filled.loc[learning.index, columns]
    shifts = (filled.groupby("site")[columns].mean() - pool.mean()) / pool.std(ddof=0)
    drawn = np.hstack([trace["z"] for trace in chart["data"]])
    assert drawn == pytest.approx(shifts.loc[NAMES].T.clip(-4, 4).to_numpy(), abs=1e-4)
    assert "drift c4 1 In 'run12' it is stuck at one value." in words(page)
    assert "1 column had gaps while learning. The most in one state: c3 20%." in words(page)


def test_the_alignment_is_what_align_writes(made, tmp_path):
    store, _, learning, page, written = made
    learning.to_parquet(rows := tmp_path / "rows.parquet")
    store.align(rows, to=tmp_path / "aligned.parquet")
    column = figures(page)["alignment"]["layout"]["xaxis"]["title"]["text"].split()[0]
    before, after = (
        np.ptp(own.groupby("site")[column].mean()) / learning[column].std(ddof=0)
        for own in (learning, pd.read_parquet(tmp_path / "aligned.parquet"))
    )
    assert after < before / 5
    told = f"In {column!r} the states lie {before:.1f}σ apart, and {after:.1f}σ once aligned."
    assert told in written.conclusion


def test_scores_are_drawn_by_state_and_over_time(made):
    store, _, _, page, _ = made
    _, predictor, *checked = figures(page)["performance"]["data"]
    assert predictor["y"] == pytest.approx([store.model().expected.scores[n] for n in NAMES[:5]])
    later = sorted(pair for trace in checked for pair in zip(trace["x"], trace["y"], strict=True))
    assert [y for _, y in later] == pytest.approx(store.history().predictor_score.values)


def test_a_broken_column_is_not_drawn_as_a_change_past_the_limit(tmp_path):
    table, store = sites(NAMES), Store(tmp_path / "store")
    new = table.site == "run12"
    table.loc[new & (table.index % 2 == 0), "c4"] = np.nan
    store.ingest(table[~new], state_column="site", target="y")
    store.fit()
    store.ingest(table[new])
    assert store.check().states["run12"].score < 1
    assert plots.checks(store).data[0].name == "Drift in a column or the score (1)"


def test_gaps_do_not_set_a_states_ring_apart():
    rng, site = np.random.default_rng(0), np.repeat(list("abc"), 2000)
    X = rng.normal(size=(6000, 2))
    X[:1800, 0] = np.nan
    rings = [t for t in plots.states(LIFE().fit(X, states=site)).data if t.mode == "lines"]
    # Two standard deviations in every direction. Filled with means, "a" would have 0.8 in one.
    assert np.array([np.hypot(ring.x, ring.y) for ring in rings]) == pytest.approx(2, abs=0.3)


def test_the_conclusion_leaves_the_details_and_unchecked_columns_alone(tmp_path):
    store = Store(tmp_path / "store")
    store.ingest(sites(NAMES).drop(columns="y"), state_column="site")
    store.fit()
    (told,) = store.report(page := tmp_path / "report.html").conclusion
    assert told.endswith("once aligned.")
    assert "The model keeps 3 of 5 directions." in words(page)
    assert "raised an alarm" not in words(page)


def test_a_predictor_that_does_not_transfer_is_called_useless(tmp_path):
    table, store = sites(NAMES[:4]), Store(tmp_path / "store")
    table["y"] = np.random.default_rng(1).normal(size=600) + np.repeat([-3, 3, -1, 1], 150)
    store.ingest(table.drop(columns=["c0", "c1"]), state_column="site", target="y")
    assert store.fit().expected.mean < 0
    store.report(page := tmp_path / "report.html", evaluate=False)
    assert "too far off to be of use" in words(page)
