"""Channels of text and of categories."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.metrics import adjusted_rand_score

from benchmarks.hmm.planted import beliefs, slow_regimes
from lifestream import DataError, NonparametricHMM, Store, plots
from tests.hmm.stores import stored_tags

SYMBOLS = np.array(["idle", "read", "<write>", "error"])
CHANCES = np.array([[0.7, 0.2, 0.08, 0.02], [0.1, 0.1, 0.3, 0.5]])


def events(regimes, rng):
    return SYMBOLS[(rng.random((len(regimes), 1)) > CHANCES.cumsum(axis=1)[regimes]).sum(axis=1)]


RNG = np.random.default_rng(0)
REGIMES, LEVELS = slow_regimes(4000, 2, 80, RNG), slow_regimes(4000, 2, 80, RNG)
FRAME = pd.DataFrame(
    {
        "event": events(REGIMES, RNG),
        "load": RNG.standard_normal(4000) + 4 * LEVELS,
        "other": events(LEVELS, RNG),
    }
)
EVENTS = FRAME["event"].to_numpy()


@pytest.fixture(scope="module")
def hmm():
    return NonparametricHMM().fit(EVENTS)


def test_one_channel_of_text_gives_its_regimes_and_their_probabilities(hmm):
    assert hmm.n_states_ == 2
    assert adjusted_rand_score(REGIMES, hmm.decode(EVENTS)) > 0.85
    calm = int(hmm.emissions_.mode[1] == "idle")
    places = [hmm.emissions_.symbols.index(symbol) for symbol in SYMBOLS]
    np.testing.assert_allclose(
        hmm.emissions_.probabilities[[calm, 1 - calm]][:, places], CHANCES, atol=0.04
    )
    assert str(hmm.regimes_[calm].traits[0]).startswith("x0 is 'idle' more often")
    table = CHANCES.T[pd.Index(SYMBOLS).get_indexer(EVENTS)]
    before = beliefs(np.full(2, 0.5), np.array([[79, 1], [1, 79]]) / 80, table)
    assert hmm.score(EVENTS) == pytest.approx(np.log((before * table).sum(axis=1)).sum(), abs=15)
    assert set(hmm.predict(EVENTS)) == {"idle", "error"}
    assert {*SYMBOLS} <= set(hmm.sample(500, random_state=0)[0])


@pytest.mark.parametrize(
    "wrap", [list, pd.Series, pd.Categorical, lambda x: x.astype(str), lambda x: pa.table({"x": x})]
)
def test_any_kind_of_text_gives_the_same_answer(hmm, wrap):
    assert np.array_equal(hmm.decode(wrap(EVENTS[:300])), hmm.decode(EVENTS[:300]))


def test_a_missing_symbol_is_bridged_and_a_new_one_is_a_surprise(hmm):
    scores = hmm.score_samples(["idle", None, "idle", np.nan, "panic"])
    assert np.isnan(scores).tolist() == [False, True, False, True, False]
    assert scores[4] < -7
    assert hmm.check(EVENTS[:2000]).verdict == "ok"
    assert hmm.check([*EVENTS[:100], *["panic", "idle"] * 50]).verdict == "anomaly"


def test_text_is_refused_where_numbers_were_learned():
    with pytest.raises(DataError, match="channel 0 holds string"):
        NonparametricHMM(2).fit(FRAME["load"]).decode(EVENTS)


@pytest.mark.parametrize("columns", [["event", "load"], ["event", "other"]])
def test_regimes_need_every_channel_and_survive_parts_and_pickles(columns):
    frame, truth = FRAME[columns], 2 * REGIMES + LEVELS
    hmm = NonparametricHMM().partial_fit(frame[:2]).partial_fit(frame[2:3000])
    hmm = pickle.loads(pickle.dumps(hmm)).partial_fit(frame[3000:])
    assert hmm.n_states_ == 4
    assert adjusted_rand_score(truth, hmm.decode(frame)) > 0.8
    assert all("event" in [t.channels[0] for t in regime.traits] for regime in hmm.regimes_)
    assert set(hmm.predict(frame)[:, 0]) == {"idle", "error"}
    assert len(plots.regimes(hmm, frame).layout.yaxis.ticktext) == 2


@pytest.mark.parametrize("columns", [["event"], ["event", "load"], ["event", "other"]])
def test_every_command_takes_symbols(cli, tmp_path, columns):
    store, old, new, out = (tmp_path / name for name in ("s", "old.csv", "new.csv", "out.csv"))
    FRAME[columns][:3000].to_csv(old, index=False)
    FRAME[columns][3000:].to_csv(new, index=False)
    assert cli("ingest", store, old, "--no-state").code == 0
    assert "'idle'" in cli("hmm", "fit", store).out
    assert cli("hmm", "tag", store).code == 0
    truth = REGIMES + 2 * LEVELS * (len(columns) > 1)
    assert adjusted_rand_score(truth[:3000], stored_tags(store)) > 0.8
    ahead = cli("hmm", "forecast", store, "--json").json
    assert (np.ravel(ahead["mode"])[0] in SYMBOLS, np.ravel(ahead["mean"])[0]) == (True, None)
    assert cli("hmm", "forecast", store).code == 0
    assert cli("hmm", "score", store, new, "-o", out).code == 0
    written = pd.read_csv(out)["value" if len(columns) == 1 else "event.value"]
    assert written.tolist() == EVENTS[3000:].tolist()
    assert cli("hmm", "check", store, new, "--json").json["verdict"] == "ok"
    Store(store).report(tmp_path / "page.html")
    assert "<write>" not in (tmp_path / "page.html").read_text()
    assert cli("verify", store).code == 0
