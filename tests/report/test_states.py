"""The report's figures on columns, alignment and scores, against the rows themselves."""

import numpy as np
import pandas as pd
import pytest

from lifestream import Store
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
    assert "1 had gaps while learning. The most in one state: c3 20%." in words(page)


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
