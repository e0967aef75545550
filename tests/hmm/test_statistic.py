import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from lifestream.core.errors import DataError
from lifestream.hmm import smoothing
from lifestream.hmm.cells import N_CELLS, CellMap
from lifestream.hmm.counts import LAGS, Counts
from lifestream.hmm.order import ends
from tests.hmm.oracles import UNIT_CELLS, broken_chunk, count_by_hand, cut, triples, unbroken

G = N_CELLS


def by_hand(chunk):
    return count_by_hand(UNIT_CELLS, np.split(chunk.values[:, 0], np.flatnonzero(chunk.starts)))


@settings(max_examples=15)
@given(st.integers(0, 999), st.sets(st.integers(1, 59), max_size=30))
def test_any_chunking_counts_the_triples_of_the_whole_stream(seed, cuts):
    stream = broken_chunk(60, seed)
    assert np.array_equal(triples(Counts.of(UNIT_CELLS, cut(stream, cuts), 60)), by_hand(stream))


@pytest.mark.parametrize("cuts", [range(24), [1, 3, 6, 10, 15, 16, 18], [12], []])
def test_shards_counted_apart_and_joined_by_their_ends_give_the_whole(cuts):
    stream = broken_chunk(24, 3, missing=0.05, starts=0.08)
    shards = cut(stream, cuts)
    total = Counts.of(UNIT_CELLS, map(ends, shards), 24)
    for shard in reversed(shards):
        total += Counts.of(UNIT_CELLS, [shard], len(shard))
    assert total.count.sum() > 5
    assert np.array_equal(triples(total), by_hand(stream))


def test_interleaved_sequences_are_kept_apart():
    one, other = np.arange(10.0), np.arange(50.0, 60)
    chunks = [
        unbroken(values[row : row + 2], name)
        for row in range(0, 10, 2)
        for name, values in [("one", one), ("other", other)]
    ]
    expected = count_by_hand(UNIT_CELLS, [one, other])
    assert np.array_equal(triples(Counts.of(UNIT_CELLS, chunks, 20)), expected)


@pytest.mark.parametrize("rows", [8, 200, 5000])
def test_the_folds_are_of_like_size(rows):
    sizes = Counts.of(UNIT_CELLS, [broken_chunk(rows, 0, 0, 0)], rows).folds.sum(axis=(1, 2, 3))
    assert sizes.sum() == rows - 2
    assert sizes.min() >= sizes.sum() / 3


def test_statistics_on_different_cells_do_not_merge():
    with pytest.raises(DataError, match="different cells"):
        Counts.of(UNIT_CELLS, [], 0) + Counts.of(CellMap(UNIT_CELLS.edges * 2), [], 0)


def test_a_statistic_pickles_small_and_whole():
    counts = Counts.of(UNIT_CELLS, [broken_chunk(500, 0)], 500)
    pickled = pickle.dumps(counts)
    assert len(pickled) < 600_000
    assert np.array_equal(pickle.loads(pickled).folds, counts.folds)


@given(st.lists(st.floats(-1e100, 1e100), min_size=2, max_size=40).filter(lambda v: len({*v}) > 1))
def test_cells_have_width_and_hold_their_pilot(values):
    pilot = np.array(values)
    if np.ptp(pilot) < 1e-150:
        with pytest.raises(DataError, match="Rescale"):
            CellMap.from_pilot(pilot)
        return
    cells = CellMap.from_pilot(pilot)
    index = cells.index(pilot)
    assert np.all(cells.widths > 0)
    assert np.all((cells.edges[index] <= pilot) & (pilot <= cells.edges[index + 1]))


def test_cells_resolve_the_bulk_of_a_heavy_tail():
    values = np.exp(3 * np.random.default_rng(0).standard_normal(20_000))
    assert np.histogram(values, G)[0].max() > 0.9 * len(values)
    assert np.bincount(CellMap.from_pilot(values).index(values)).max() < 0.05 * len(values)


def test_outliers_fall_in_the_end_cells_and_are_counted():
    values = np.array([-5, 0, 127.5, 1e9, np.nan])
    assert UNIT_CELLS.index(values).tolist() == [0, 0, 127, 127, -1]
    assert UNIT_CELLS.count_outside(values) == 2


def test_the_cosines_are_orthogonal():
    basis = smoothing.cosines(G)
    np.testing.assert_allclose(basis.T @ basis, G * np.eye(G), rtol=0, atol=1e-10)


@pytest.mark.parametrize("bandwidth", [0, 0.002, 0.02, 0.3])
def test_smoothing_keeps_mass(bandwidth):
    np.testing.assert_allclose(smoothing.smoother(G, bandwidth).sum(axis=0), 1, rtol=0, atol=1e-10)


def test_the_smoother_is_the_reflected_gaussian():
    x = (np.arange(G) + 0.5) / G
    expected = sum(stats.norm.pdf(x[:, None], image, 0.02) for image in (x, -x, 2 - x)) / G
    np.testing.assert_allclose(smoothing.smoother(G, 0.02), expected, rtol=0, atol=1e-10)


def test_the_cross_validation_loss_is_that_of_leaving_each_pair_out():
    ahead, behind = np.random.default_rng(0).integers(30, 70, (2, 25))
    pairs = np.zeros((G, G))
    np.add.at(pairs, (ahead, behind), 1)
    kernel = G * smoothing.smoother(G, 0.05)
    bumps = np.einsum("an,bn->nab", kernel[:, ahead], kernel[:, behind])
    left_out = [np.delete(bumps[:, ahead[n], behind[n]], n).mean() for n in range(25)]
    expected = np.mean(bumps.mean(axis=0) ** 2) - 2 * np.mean(left_out)
    assert smoothing.cross_validation_loss(pairs, np.array([0.05])) == pytest.approx([expected])


def test_pairs_are_those_counted_by_hand_however_the_stream_is_cut():
    stream = broken_chunk(900, 0, starts=0.005)
    expected, runs = np.zeros((len(LAGS), 128, 128), int), np.cumsum(stream.starts)
    for scale, lags in enumerate(LAGS):
        for lag, row in ((back, end) for back in lags[lags > 0] for end in range(back, 900)):
            pair = stream.values[[row, row - lag], 0]
            if runs[row] == runs[row - lag] and not np.isnan(pair).any():
                expected[scale, *pair.astype(int)] += 1
    assert np.array_equal(Counts.of(UNIT_CELLS, cut(stream, [1, 2, 90, 500]), 900).pairs, expected)
