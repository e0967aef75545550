"""Several channels, and regimes that last."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn.metrics import adjusted_rand_score

from benchmarks.hmm import planted_channels as planted
from benchmarks.hmm.planted import slow_regimes
from lifestream import DataError, NonparametricHMM, plots
from lifestream.hmm import stream
from lifestream.hmm.model import StateModel
from lifestream.hmm.quantiser import Quantiser
from lifestream.hmm.stream import Chunk, Sample
from lifestream.hmm.student import Student
from tests.hmm.oracles import unbroken

VALUES, REGIMES = planted.correlated(np.random.default_rng(0), rows=10_000)
FRAME = pd.DataFrame(VALUES, columns=list("abcd"))


@pytest.fixture(scope="module")
def hmm():
    return NonparametricHMM().fit(FRAME)


def recovery(hmm, values, regimes):
    return adjusted_rand_score(regimes, hmm.decode(values))


def test_regimes_that_differ_only_in_a_correlation_are_found_and_described(hmm):
    assert hmm.n_states_ == 2
    assert recovery(hmm, VALUES, REGIMES) > 0.9
    assert NonparametricHMM().fit(VALUES[:, 0]).n_states_ == 1
    states = hmm.decode(VALUES)
    for state, regime in enumerate(hmm.regimes_):
        own, trait = REGIMES[states == state].mean().round() == REGIMES, regime.traits[0]
        assert (trait.kind, trait.channels) == ("correlation", ("a", "b"))
        assert trait.value == pytest.approx(1.4 * REGIMES[own][0] - 0.7, abs=0.1)
        assert regime.share == pytest.approx(own.mean(), abs=0.02)
        stays = np.count_nonzero(np.diff(own, prepend=False) & own)
        assert regime.duration == pytest.approx(own.sum() / stays, rel=0.3)


def test_wide_rows_are_reduced_to_the_directions_that_persist():
    rng = np.random.default_rng(1)
    values, regimes = planted.mixed(planted.correlated(rng, 10_000, 30), rng)
    hmm = NonparametricHMM(2).fit(values)
    assert hmm._fit.model.cells.directions.shape == (30, 2)
    assert recovery(hmm, values, regimes) > 0.9


def test_gaps_gross_values_and_dead_channels_do_not_hide_regimes():
    rng = np.random.default_rng(2)
    values, regimes = planted.with_gaps(planted.shifted(rng, 4000, 3), 0.3, rng)
    values[[5, 900], [0, 3]], values[40:43] = [-999, 1e300], np.nan
    values = np.c_[values, np.full(4000, 7.0), np.full(4000, np.nan)]
    hmm = NonparametricHMM().fit(values)
    assert recovery(hmm, values, regimes) > 0.95
    assert np.array_equal(np.isnan(hmm.score_samples(values)), np.isnan(values).all(axis=1))
    np.testing.assert_allclose(hmm.forecast(values).quantiles([0.1, 0.9])[0, 6], 7)


@pytest.mark.parametrize("known", [[0, 1, 2, 3], [0, 2, 3], [1], [2, 3]])
def test_the_density_of_the_known_channels_is_the_mixture_s_margin(known):
    rng = np.random.default_rng(3)
    values = 3 + VALUES[:600] @ rng.standard_normal((4, 4))
    cells, rows = Quantiser.from_pilot(values), np.full((20, 4), np.nan)
    rows[:, known] = values[:20, known]
    loading, parts = cells.correlation @ cells.directions, []
    for centre, variance, share in zip(cells.centres, cells.variances, cells.shares, strict=True):
        mean = cells.mean + cells.scale * (loading @ centre)
        spread = cells.correlation + (variance - 1) * loading @ loading.T
        spread = (spread * np.outer(cells.scale, cells.scale))[np.ix_(known, known)]
        parts.append(
            np.log(share) + stats.multivariate_normal.logpdf(rows[:, known], mean[known], spread)
        )
    model = StateModel(cells, np.ones(1), np.ones((1, 1)), cells.shares[:, None])
    scores = next(model.filter([Chunk.unbroken(rows)])).log_density
    np.testing.assert_allclose(scores, special.logsumexp(parts, axis=0), atol=1e-4)


@pytest.mark.parametrize("known", [[0, 1], [1]])
def test_the_smooth_density_is_student_s_and_so_is_its_margin(known):
    values, rows = 3 + VALUES[:600, :2] @ [[2, 1], [0, 5]], np.full((20, 2), np.nan)
    cells, rows[:, known] = Quantiser.from_pilot(values), values[:20, known]
    student = Student(1.0, 4.0, np.array([[0.5, -1]]), np.array([[[2, 0.6], [0.6, 0.5]]]))
    model = StateModel(cells, np.ones(1), np.ones((1, 1)), cells.shares[:, None], student=student)
    loading = (cells.scale[:, None] * cells.correlation @ cells.directions)[known]
    centre = cells.mean[known] + loading @ student.centres[0]
    expected = stats.multivariate_t(centre, loading @ student.scales[0] @ loading.T, 4)
    scores = next(model.filter([Chunk.unbroken(rows)])).log_density
    np.testing.assert_allclose(scores, expected.logpdf(rows[:, known]), atol=1e-4)


def test_held_out_rows_choose_smooth_densities_for_gaussians_and_cells_for_odd_shapes():
    rng = np.random.default_rng(0)
    values, regimes = planted.shifted(rng, 400, 3, 25)
    few = NonparametricHMM(3).fit(values)
    assert (few._fit.model.smooth_share, recovery(few, values, regimes) > 0.97) == (1, True)
    # Four blobs on the axes, or on the diagonals: the means and covariances are the same.
    regimes = slow_regimes(4000, 2, 50, rng)
    angles = np.pi / 2 * rng.integers(4, size=4000) + np.pi / 4 * regimes
    values = np.c_[np.cos(angles), np.sin(angles)] + 0.2 * rng.standard_normal((4000, 2))
    odd = NonparametricHMM().fit(values)
    assert (odd.n_states_, odd._fit.model.smooth_share < 0.2) == (2, True)
    assert recovery(odd, values, regimes) > 0.97


def test_few_gaussian_rows_of_one_channel_score_nearly_as_the_true_densities():
    rng = np.random.default_rng(0)
    regimes = slow_regimes(3300, 2, 30, rng)
    values = rng.standard_normal(3300) + 5 * regimes
    scores = NonparametricHMM(2).fit(values[:300]).score_samples(values[300:])
    truth = stats.norm.entropy() + stats.bernoulli.entropy(1 / 30)
    assert -scores.mean() < truth + 0.06


def test_a_sample_has_each_regime_s_correlation_and_scores_as_well_as_its_own_density(hmm):
    values, states = hmm.sample(10_000, random_state=0)
    for state, regime in enumerate(hmm.regimes_):
        found = np.corrcoef(values[states == state, :2].T)[0, 1]
        assert found == pytest.approx(regime.traits[0].value, abs=0.15)
    gaussian = stats.multivariate_normal(VALUES.mean(axis=0), np.cov(VALUES.T))
    assert hmm.score(VALUES) > gaussian.logpdf(VALUES).sum() + 0.3 * len(VALUES)


def test_forecasts_have_a_channel_axis_and_cover():
    values, _ = planted.shifted(np.random.default_rng(4), 4000, 3)
    hmm = NonparametricHMM(3, refine=1).fit(values)
    low, high = np.moveaxis(hmm.predict_quantiles(values, [0.05, 0.95]), 2, 0)
    assert np.mean((low < values) & (values < high)) == pytest.approx(0.9, abs=0.02)
    assert np.std(hmm.predict(values) - values) == pytest.approx(1, abs=0.06)
    ahead = hmm.forecast(values[:-1], 17_000)
    np.testing.assert_allclose(ahead.mean[0], hmm.predict(values)[-1])
    np.testing.assert_allclose(ahead.mean[-1], values.mean(axis=0), atol=0.3)
    density = hmm.predict_density(values[:9])
    np.testing.assert_allclose((density.density * np.diff(density.edges)).sum(axis=2), 1)


def test_frames_are_read_by_name_and_other_widths_are_refused(hmm):
    assert np.array_equal(hmm.decode(FRAME[list("dbca")][:500]), hmm.decode(VALUES[:500]))
    with pytest.raises(DataError, match="has the channels 'a'"):
        hmm.decode(FRAME.rename(columns={"a": "z"}))
    with pytest.raises(DataError, match="has 4 channels, and the series has 1"):
        hmm.decode(VALUES[:, 0])


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (VALUES[:20], {}, "Too few rows"),
        (np.ones((99, 2)), {}, "Every channel is constant"),
        (VALUES[:100], {"n_states": 20}, "fewer states"),
        (VALUES[:100], {"bandwidth": 0.1}, "for one channel"),
    ],
)
def test_what_cannot_be_fitted_is_refused(values, options, message):
    with pytest.raises(DataError, match=message):
        NonparametricHMM(**options).fit(values)


def test_regimes_keep_their_order_as_their_shares_change():
    rng = np.random.default_rng(5)
    values, regimes = planted.shifted(rng, 3000, 3)
    hmm = NonparametricHMM(3).fit(values)
    before = hmm.decode(values)
    hmm.partial_fit(values[np.tile(np.flatnonzero(before == 2), 3)])
    assert hmm.startprob_.argmax() == 2
    assert np.mean(hmm.decode(values) == before) > 0.99
    assert NonparametricHMM("validate").fit(values[:600]).n_states_ >= len(set(regimes[:480]))


def test_a_smooth_channel_gets_its_regimes_and_still_predicts_by_bands():
    values, regimes = planted.one_smooth_channel(np.random.default_rng(6), 10_000)
    hmm = NonparametricHMM().fit(values)
    bands = NonparametricHMM(hmm._fit.model.n_states).fit(values)
    assert recovery(hmm, values, regimes) > 0.9 > 0.6 > recovery(bands, values, regimes)
    assert np.array_equal(hmm.predict(values), bands.predict(values))


@pytest.mark.parametrize(
    "values",
    [
        planted.smooth(np.random.default_rng(7), 4000, 3, 0.97),
        planted.smooth(np.random.default_rng(7), 2000, 1, 0.6),
        planted.smooth(np.random.default_rng(7), 2000, 2, 0).cumsum(axis=0),
        np.random.default_rng(7).exponential(size=(3000, 3)),
    ],
)
def test_smooth_or_skewed_noise_has_no_regimes(values):
    assert NonparametricHMM().fit(values).n_states_ == 1


def test_a_rare_regime_is_counted():
    rng = np.random.default_rng(8)
    values, regimes = planted.shifted(rng, 5000, 2, 50)
    values[3000:3100], regimes[3000:3100] = rng.normal(-3, 1, (100, 6)), 2
    hmm = NonparametricHMM().fit(values)
    assert (hmm.n_states_, recovery(hmm, values, regimes) > 0.98) == (3, True)


def test_the_chart_colours_the_telling_channels_by_regime(hmm):
    figure = plots.regimes(hmm, VALUES[:500])
    assert list(figure.layout.yaxis.ticktext) == ["a", "b"]
    rows = next(t for t in figure.data if t.name == "regime-1" and t.mode == "markers")
    assert list(rows.x) == list(np.flatnonzero(hmm.decode(VALUES[:500]) == 1))


def test_a_sample_is_bounded_and_uniform_and_joins_only_neighbours(monkeypatch):
    monkeypatch.setattr(stream, "SAMPLE_ROWS", 40_000)
    sample = Sample.empty(1)
    for part in np.split(np.arange(400_000.0), [100, 300_000, 301_000]):
        sample = sample.extended(unbroken(part).split())
    assert 39_000 < len(sample.values) <= 40_000
    assert np.mean(sample.values >= 300_000) == pytest.approx(0.25, abs=0.1)
    assert sample.starts[1:][np.diff(sample.values[:, 0]) != 1].all()
    assert sample.starts.sum() < 200


def test_more_channels_than_rows_and_nullable_columns():
    regimes = np.arange(150) // 25 % 2
    values = np.random.default_rng(0).standard_normal((150, 300)) + 2 * regimes[:, None]
    frame = pd.DataFrame(values, dtype="Float64").mask(values > 5)
    assert recovery(NonparametricHMM(2).fit(frame), frame, regimes) == 1
