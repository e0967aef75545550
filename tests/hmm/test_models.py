"""On exact probabilities, every estimate must be exact."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lifestream.hmm.baum_welch import CodedRows, climb, stream_expectations
from lifestream.hmm.cells import N_CELLS, CellMap, Predictive
from lifestream.hmm.counts import Counts
from lifestream.hmm.smoothing import pair_density, smoother
from lifestream.hmm.spectral import SpectralModel
from lifestream.hmm.stream import Chunk
from tests.hmm.oracles import (
    UNIT_CELLS,
    broken_chunk,
    cut,
    paths,
    random_model,
    triple_probabilities,
    triples,
)

assert_exact = partial(np.testing.assert_allclose, rtol=0, atol=1e-10)
seeds, cuts = st.integers(0, 999), st.sets(st.integers(1, 6))


@pytest.fixture(scope="module", params=[2, 4])
def truth(request):
    return random_model(request.param, seed=request.param)


def learned(truth, bandwidth=0.0):
    return SpectralModel.learn(UNIT_CELLS, triple_probabilities(truth), truth.n_states, bandwidth)


def test_the_pair_density_has_the_rank_of_the_states(truth):
    density = pair_density(triple_probabilities(truth).sum(axis=0), 0)
    singular = np.linalg.svd(density, compute_uv=False)
    assert singular[truth.n_states - 1] > 0.01
    assert singular[truth.n_states] < 1e-10


def test_the_operators_sum_to_the_transition_in_another_basis(truth):
    found = np.sort_complex(np.linalg.eigvals(learned(truth).propagator))
    assert_exact(found, np.sort_complex(np.linalg.eigvals(truth.transition)))


@pytest.mark.parametrize("bandwidth", [0, 0.02])
def test_the_spectral_filter_is_the_forward_filter_with_smoothed_emissions(truth, bandwidth):
    spectral, stream = learned(truth, bandwidth), broken_chunk(200, 0)
    smoothed = replace(truth, emission=smoother(N_CELLS, bandwidth) @ truth.emission)
    (expected,) = smoothed.filter([stream])
    parts = list(spectral.filter(cut(stream, [1, 90])))
    beliefs = np.concatenate([part.beliefs[:-1] for part in parts])
    assert sum(part.restarts for part in parts) == 0
    assert_exact(beliefs @ spectral.readout.T, expected.predictive.probabilities)


def test_the_operators_give_back_the_emissions(truth):
    found = learned(truth).emissions(np.random.default_rng(0).standard_normal(N_CELLS))
    assert_exact(found[:, np.argsort(np.arange(N_CELLS) @ found)], truth.emission)


def test_an_overgrown_spectral_model_restarts_and_still_predicts_densities(truth):
    stream = Chunk.unbroken(truth.sample(400, np.random.default_rng(0))[0])
    counts = triples(Counts.of(UNIT_CELLS, [stream[:200]], 200))
    spectral = SpectralModel.learn(UNIT_CELLS, counts, 12, 0.01)
    (filtered,) = spectral.filter([stream[200:]])
    assert filtered.restarts > 0
    assert np.minimum(filtered.beliefs @ spectral.readout.T, 0).sum(axis=1).min() >= -0.05
    assert filtered.predictive.probabilities.min() > 0
    assert_exact(filtered.predictive.probabilities.sum(axis=1), 1)


@given(seeds, cuts)
def test_filter_and_smoother_agree_with_summing_over_every_path(seed, cuts):
    model, stream = random_model(3, seed), broken_chunk(7, seed, 0.2, 0.2)
    every, weights = paths(model, stream)
    expected = np.array([np.bincount(states, weights) for states in every.T]) / weights.sum()
    chunks = cut(stream, cuts)
    assert_exact(model.log_likelihood(chunks), np.log(weights.sum()))
    assert_exact(np.concatenate([*model.posteriors(chunks)]), expected)


@given(seeds, cuts, st.sampled_from([1.0, 0.3]))
def test_the_viterbi_path_is_the_likeliest_of_all(seed, cuts, weight):
    model, stream = replace(random_model(3, seed), weight=weight), broken_chunk(7, seed, 0.2, 0.2)
    every, weights = paths(replace(model, emission=model.emission**weight), stream)
    path = np.concatenate([*model.viterbi(cut(stream, cuts))])
    assert weights[(every == path).all(axis=1)] == pytest.approx(weights.max(), rel=1e-9, abs=0)


def test_each_sequence_is_smoothed_on_its_own():
    model = random_model(3, 0)
    one, other = broken_chunk(20, 1), replace(broken_chunk(20, 2), sequence="other")
    mixed = [*model.posteriors([one[:8], other[:5], one[8:], other[5:]])]
    for alone, parts in [(one, mixed[::2]), (other, mixed[1::2])]:
        assert_exact(np.concatenate(parts), next(model.posteriors([alone])))


def expected_by_paths(model, stream):
    every, weights = paths(model, stream)
    weights /= weights.sum()
    moves, emitted = np.zeros_like(model.transition), np.zeros_like(model.emission)
    for row, value in enumerate(stream.values[:, 0]):
        if row and not stream.starts[row]:
            np.add.at(moves, (every[:, row], every[:, row - 1]), weights)
        if not np.isnan(value):
            np.add.at(emitted[int(value)], every[:, row], weights)
    return np.bincount(every[:, 0], weights), moves, emitted


@given(seeds, cuts)
def test_expected_counts_over_a_stream_agree_with_every_path(seed, cuts):
    model, stream = random_model(3, seed), broken_chunk(7, seed, 0.2, 0.2)
    _, moves, emitted = expected_by_paths(model, stream)
    in_memory = CodedRows.of(UNIT_CELLS, stream).expect(model)
    for found in stream_expectations(model, cut(stream, cuts)), in_memory:
        assert_exact(found.moves, moves)
        assert_exact(found.emitted, emitted)


def test_baum_welch_climbs_to_the_model_that_drew_the_rows(truth):
    values, _ = truth.sample(20_000, np.random.default_rng(0))
    rows = CodedRows.of(UNIT_CELLS, Chunk.unbroken(values))
    start = random_model(truth.n_states, 9)
    scores = [climb(start, rows.expect, np.eye(N_CELLS), passes)[0] for passes in (1, 2, 3, 9)]
    score, model = climb(start, rows.expect, np.eye(N_CELLS), 200)
    assert np.diff([*scores, score]).min() > 0
    assert score > rows.expect(truth).log_likelihood
    np.testing.assert_allclose(model.transition, truth.transition, atol=0.04)


def test_a_forecast_follows_the_powers_of_the_transition(truth):
    stream = broken_chunk(30, 0)
    posterior = next(truth.posteriors([stream]))
    ahead = [np.linalg.matrix_power(truth.transition, k) @ posterior[-1] for k in (1, 2, 3)]
    assert_exact(truth.forecast([stream], 3).probabilities, ahead @ truth.emission.T)
    assert_exact(truth.shares, truth.initial)


def test_mean_mode_and_quantiles_allow_for_unequal_cells():
    predictive = Predictive(CellMap(np.array([0.0, 1, 5])), np.array([[0.4, 0.6]]))
    assert_exact(predictive.density, [[0.4, 0.15]])
    assert_exact(predictive.mean, [2.0])
    assert_exact(predictive.mode, [0.5])
    assert_exact(predictive.quantiles([0.1, 0.4, 0.7]), [[0.25, 1, 3]])
