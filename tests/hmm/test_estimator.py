import doctest
import pickle
import tracemalloc
from dataclasses import replace

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from benchmarks.hmm import real as hmm_real
from benchmarks.hmm import synthetic as hmm_synthetic
from benchmarks.hmm.planted import Planted, agreement
from lifestream import DataError, LifestreamWarning, NonparametricHMM
from lifestream.estimators import hmm as module

PLANTED = Planted.draw(3, np.random.default_rng(0))
VALUES, STATES = PLANTED.sample(10_000, np.random.default_rng(1))
SHORT = VALUES[:600]


@pytest.fixture(scope="module")
def hmm():
    return NonparametricHMM().fit(VALUES)


def spectral(n_states=3):
    return NonparametricHMM(n_states, method="spectral")


def test_the_example_in_the_docstring():
    result = doctest.testmod(module)
    assert (result.failed, result.attempted > 0) == (0, True)


def test_each_method_is_as_accurate_as_it_should_be():
    found = hmm_synthetic.trial(states=4, rows=10_000, seed=0, starts=0)
    assert max(found["refined"]["L1"], found["polished"]["L1"]) < 0.12
    assert found["polished"]["L1"] < found["spectral"]["L1"] < 0.21
    assert found["refined"]["tagged"] > found["true model"]["tagged"] - 0.02
    assert found["polished"]["covered"] == pytest.approx(0.9, abs=0.03)


def test_it_finds_the_states_and_their_transitions(hmm):
    order = np.argsort([VALUES[state == STATES].mean() for state in range(3)])
    assert hmm.n_states_ == 3
    assert np.mean(order[hmm.decode(VALUES)] == STATES) > 0.93
    # Smoothed emissions overlap more than the true ones, which makes states look stickier.
    np.testing.assert_allclose(hmm.transmat_, PLANTED.transition[np.ix_(order, order)], atol=0.08)
    np.testing.assert_allclose(hmm.startprob_, PLANTED.stationary[order], atol=0.04)


def test_slow_regimes_do_not_seem_slower_than_they_are():
    slow = replace(PLANTED, transition=0.97 * np.eye(3) + 0.01)
    hmm = NonparametricHMM(3).fit(slow.sample(10_000, np.random.default_rng(0))[0])
    np.testing.assert_allclose(1 / (1 - hmm.transmat_.diagonal()), 50, rtol=0.35)


def test_heavy_tails_do_not_hide_the_states():
    values = np.exp(12 * VALUES)
    hmm = NonparametricHMM(3).fit(values)
    assert agreement(hmm.decode(values), STATES) > 0.9
    assert hmm.predict_quantiles(values, 0.05).min() > 0


def test_units_do_not_matter(hmm):
    moved = NonparametricHMM().fit(1e9 + 1000 * VALUES)
    expected = hmm.predict(SHORT)
    np.testing.assert_allclose(
        (moved.predict(1e9 + 1000 * SHORT) - 1e9) / 1000, expected, atol=1e-3
    )
    assert moved.score(1e9 + 1000 * SHORT) == pytest.approx(
        hmm.score(SHORT) - 600 * np.log(1000), abs=0.5
    )


def test_independent_values_have_one_state():
    assert NonparametricHMM().fit(np.random.default_rng(0).permutation(VALUES)).n_states_ == 1


def test_validation_takes_enough_states_for_a_cycle():
    cycle = np.arange(300) % 4 + np.random.default_rng(0).normal(0, 0.1, 300)
    hmm = NonparametricHMM("validate").fit(cycle)
    assert hmm.n_states_ >= 4
    assert np.abs(hmm.predict(cycle) - cycle)[1:].mean() < 0.15


def test_a_prediction_uses_only_earlier_rows(hmm):
    changed = np.r_[SHORT[:300], 1 - SHORT[300:]]
    assert np.array_equal(hmm.predict(changed)[:301], hmm.predict(SHORT)[:301])
    assert hmm.predict(changed)[301] != hmm.predict(SHORT)[301]


def test_the_outputs_describe_one_density(hmm):
    density, forecast = hmm.predict_density(SHORT), hmm.forecast(SHORT[:-1])
    np.testing.assert_allclose(density.density @ np.diff(density.edges), 1)
    np.testing.assert_allclose(hmm.predict(SHORT), density.mean)
    np.testing.assert_allclose(hmm.predict(SHORT, statistic="mode"), density.mode)
    np.testing.assert_allclose(hmm.predict_quantiles(SHORT, [0.3])[-1:], forecast.quantiles(0.3))
    at_values = density.density[np.arange(600), np.digitize(SHORT, density.edges) - 1]
    np.testing.assert_allclose(hmm.score_samples(SHORT), np.log(at_values))
    assert hmm.score(SHORT) == pytest.approx(np.log(at_values).sum())


def test_sequences_do_not_inform_each_other(hmm):
    apart = [hmm.predict_proba(SHORT[:200]), hmm.predict_proba(SHORT[200:])]
    np.testing.assert_allclose(hmm.predict_proba(SHORT, [200, 400]), np.concatenate(apart))


def test_missing_values_are_skipped_in_learning_and_bridged_in_decoding():
    holed = np.where(np.arange(10_000) % 10 == 5, np.nan, VALUES)
    hmm = NonparametricHMM(3).fit(holed)
    assert agreement(hmm.decode(holed)[5::10], STATES[5::10]) > 0.65
    assert np.isfinite(hmm.predict(holed)).all()
    assert np.array_equal(np.isnan(hmm.score_samples(holed)), np.isnan(holed))


def test_a_sample_follows_the_model(hmm):
    values, states = hmm.sample(30_000, random_state=0)
    moves = pd.crosstab(states[:-1], states[1:], normalize="index")
    quartiles = [np.quantile(values[states == state], [0.25, 0.75]) for state in range(3)]
    np.testing.assert_allclose(moves, hmm.transmat_, atol=0.02)
    np.testing.assert_allclose(quartiles, hmm.emissions_.quantiles([0.25, 0.75]), atol=0.03)


def test_batches_of_any_size_give_the_model_of_the_whole(hmm):
    batched = NonparametricHMM()
    for batch in np.split(VALUES, [1, 2, 50, 7000]):
        batched.partial_fit(batch)
    assert np.array_equal(batched.transmat_, hmm.transmat_)


def test_no_triple_is_lost_between_batches_once_the_cells_are_frozen():
    values = np.tile(VALUES, 13)
    whole, batched = spectral().partial_fit(values[:110_000]), spectral()
    batched.partial_fit(values[:110_000])
    whole.partial_fit(values[110_000:])
    for batch in np.split(values[110_000:], [1, 2, 9000]):
        batched.partial_fit(batch)
    assert batched._learned.counts().count.sum() == len(values) - 2
    assert np.array_equal(batched.singular_values_, whole.singular_values_)


@pytest.mark.parametrize(
    "wrap",
    [
        list,
        lambda x: x[:, None],
        lambda x: pd.Series(x, index=np.arange(600.0)[::-1]),
        lambda x: pd.DataFrame({"x": x}, dtype="Float64"),
        lambda x: np.ma.masked_equal(np.nan_to_num(x, nan=-9), -9),
        lambda x: da.from_array(x, 250),
        lambda x: zarr.create_array({}, data=x),
        xr.DataArray,
    ],
)
def test_any_kind_of_array_gives_the_same_answer(hmm, wrap):
    values = np.r_[SHORT[:-2], np.nan, SHORT[-1]]
    assert np.array_equal(hmm.predict(wrap(values)), hmm.predict(values))


def test_memory_does_not_grow_with_the_series(hmm):
    def peak(rows):
        tracemalloc.start()
        hmm.score(np.broadcast_to(np.float32(0.5), rows))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(9_000_000) < 1.1 * peak(3_000_000)


def test_it_pickles_and_clones(hmm):
    assert np.array_equal(pickle.loads(pickle.dumps(hmm)).predict(SHORT), hmm.predict(SHORT))
    with pytest.raises(NotFittedError):
        clone(hmm).predict(SHORT)


def test_a_series_of_two_values_fits_more_states_than_its_rank():
    values = np.tile([0, 0, 1], 100)
    assert np.abs(NonparametricHMM(3).fit(values).predict(values) - values)[3:].max() < 0.05
    with pytest.raises(DataError, match="at most 2 states"):
        spectral().fit(values)


@pytest.mark.parametrize(
    ("values", "lengths", "message"),
    [
        (np.full(500, 3.5), None, "constant: all 500 values looked at are 3.5"),
        (VALUES[:20], None, "Too few rows: the series has 18"),
        (SHORT, [2] * 300, "Too few rows: the series has 0"),
        ([], None, "no values"),
        (np.full(500, np.nan), None, "all NaN"),
        (np.r_[SHORT, np.inf], None, "infinite in row 600"),
        (np.r_[SHORT, 1e308], None, "Rescale"),
        (SHORT.reshape(-1, 2, 2), None, "must be of shape"),
        (["low", 1.5] * 50, None, "real numbers throughout"),
        (["low"] * 99, None, "two symbols"),
        (SHORT + 1j, None, "real numbers"),
        (pd.Series(pd.date_range("2024", periods=99)), None, "real numbers"),
        (SHORT, [100, 100], "adds up to 200"),
        (SHORT, [700, -100], "positive integers"),
    ],
)
def test_bad_series_are_refused_with_the_cause(values, lengths, message):
    with pytest.raises(DataError, match=message):
        NonparametricHMM().fit(values, lengths)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_states": 0}, "from 1 to 64"),
        ({"n_states": 2.5}, "whole number"),
        ({"n_states": 64}, "fewer states"),
        ({"method": "em"}, "'polished' or 'spectral'"),
        ({"bandwidth": -1}, "from 0 to 1"),
        ({"method": "spectral", "refine": 3}, "Only the polished"),
    ],
)
def test_bad_settings_are_refused_with_the_remedy(options, message):
    with pytest.raises(DataError, match=message):
        NonparametricHMM(**options).fit(SHORT)


def test_a_spectral_model_has_no_states():
    hmm = spectral().fit(VALUES)
    assert not hasattr(hmm, "transmat_")
    with pytest.raises(DataError, match="Fit the polished model"):
        hmm.decode(SHORT)


def test_a_lost_spectral_filter_is_reported():
    with pytest.warns(LifestreamWarning, match="lost track"):
        spectral(20).fit(SHORT)


def test_values_out_of_range_are_reported_and_count_as_the_end(hmm):
    with pytest.warns(LifestreamWarning, match="50.0% of the values lie outside"):
        far = hmm.predict([0.5, 99.0] * 5)
    assert np.array_equal(far, hmm.predict([0.5, hmm.emissions_.edges[-1]] * 5))


def test_the_geyser_is_predicted_far_better_than_by_persistence(shared_data, capsys):
    hmm_real.main(["--data", str(shared_data), "--quick"])
    header, _, row = (line.split(" | ") for line in capsys.readouterr().out.splitlines())
    found = dict(zip(header, row, strict=True))
    assert float(found["polished"].split()[0]) < 0.45 * float(found["persistence"])
