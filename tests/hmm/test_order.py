import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lifestream.hmm.counts import Counts
from lifestream.hmm.order import arrange, longest_usual_step, route
from tests.hmm.oracles import UNIT_CELLS, count_by_hand, triples

NAMES = ("a", "b", "c")


def spans_of(times, codes=None, max_gap=1.5):
    codes = codes or [[0] * len(time) for time in times]
    return [
        [
            p.outline
            for p in arrange(np.zeros((len(t), 1)), np.array(t), np.array(c), NAMES, max_gap)
        ]
        for t, c in zip(times, codes, strict=True)
    ]


@settings(max_examples=20)
@given(st.integers(0, 999), st.sets(st.integers(1, 89), max_size=12), st.booleans())
def test_shuffled_spans_of_shuffled_rows_give_the_triples_in_time_order(seed, cuts, by_sequence):
    rng = np.random.default_rng(seed)
    values, codes = rng.integers(0, 128, 90).astype(float), np.repeat([0, 1, 2], 30)
    clocks = [rng.integers(50) + np.cumsum(rng.choice([1, 5], 30, p=[0.9, 0.1])) for _ in NAMES]
    time = np.concatenate(clocks) + 1_700_000_000 * 10**9
    runs = np.split(values, np.flatnonzero((np.diff(time) != 1) | (np.diff(codes) != 0)) + 1)
    written = np.arange(90) if by_sequence else np.argsort(time, kind="stable")
    files = [rng.permutation(rows) for rows in np.split(written, sorted(cuts))]
    files = [files[number] for number in rng.permutation(len(files))]

    spans = [arrange(values[rows, None], time[rows], codes[rows], NAMES, 1.5) for rows in files]
    way = route([[segment.outline for segment in segments] for segments in spans], 1.5)
    fresh = way.fresh(way.order)
    stream = [
        segment.chunk.opened((span, segment.chunk.sequence) in fresh)
        for span in way.order
        for segment in spans[span]
    ]
    apart = [segment.chunk.opened(True) for segments in spans for segment in segments]

    assert not way.overlaps
    expected = count_by_hand(UNIT_CELLS, runs)
    assert np.array_equal(triples(Counts.of(UNIT_CELLS, stream, 90)), expected)
    assert np.array_equal(triples(Counts.of(UNIT_CELLS, [*apart, *way.seams()], 90)), expected)


def test_a_span_starts_afresh_when_the_one_before_it_is_left_out():
    way = route(spans_of([[0, 1], [2, 3], [4, 5], [6, 7]]), 1.5)
    assert way.fresh([0, 2, 3]) == {(0, "a"), (2, "a")}
    assert way.with_neighbours({1}) == {0, 1, 2}


def test_rows_of_one_time_keep_their_order_and_are_counted():
    (segment,) = arrange(np.arange(5.0), np.array([2, 2, 1, 1, 1]), np.zeros(5, int), NAMES, 9)
    assert segment.chunk.values.tolist() == [2, 3, 4, 0, 1]
    assert (segment.repeated, segment.unordered) == (3, 1)


def test_overlapping_spans_are_not_joined():
    way = route(spans_of([[0, 1, 2, 3], [2, 3, 4], [5, 6]]), 1.5)
    assert way.overlaps == [(0, 1, 0.5)]
    assert way.fresh(way.order) == {(0, "a"), (1, "a")}


def test_sequences_that_disagree_on_the_order_of_spans_lose_only_their_join():
    way = route(spans_of([[0, 11], [1, 10]], [[0, 1], [0, 1]]), 1.5)
    assert way.order == [0, 1]
    assert way.fresh(way.order) == {(0, "a"), (0, "b"), (1, "b")}


@pytest.mark.parametrize(
    ("steps", "expected"),
    [([60, 61, 59, 60, 120], 90), ([0, 0, 0, 4, 0, 4], 6), ([0, 0], np.inf), ([], np.inf)],
)
def test_one_lost_tick_of_a_regular_clock_is_a_gap(steps, expected):
    assert longest_usual_step(np.array(steps)) == expected


def test_irregular_events_have_no_gaps():
    steps = np.random.default_rng(0).exponential(size=10_000)
    assert steps.max() < longest_usual_step(steps) < 30
