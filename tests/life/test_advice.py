import numpy as np
import pandas as pd
import pytest

from benchmarks.accuracy import advice
from lifestream import LIFE, evaluate
from lifestream.datasets import make_planted, make_unit_test

pytestmark = pytest.mark.filterwarnings("ignore::lifestream.LifestreamWarning")


def advise(problem):
    life = LIFE(conditional=problem.y is not None)
    return evaluate(life, problem.X, problem.y, states=problem.states)


@pytest.mark.parametrize("seed", range(3))
def test_shortcuts_that_fail_in_new_states_are_dropped(seed):
    found = advise(make_unit_test("3s", n_states=10, rows=600, seed=seed))
    assert found.recommended_k == 5
    assert found.conclusion.startswith("Keep 5 of the 10 directions.")
    assert found.life.worst[4] > 0.95 > 0.8 > found.raw.worst[0]


def test_a_gain_is_called_sure_only_when_enough_states_show_it():
    few = advise(make_unit_test("3s", n_states=10, rows=600, seed=0))
    assert (few.verdict, "could be chance" in few.conclusion) == ("stable", True)
    rng, states = np.random.default_rng(0), np.repeat(range(12), 300)
    y = rng.normal(size=len(states))
    # Each state has a shortcut of its own, and carries a copy of another's with the sign flipped.
    slopes = 3 * np.eye(12) - np.roll(np.eye(12), 1, axis=1) * 3
    X = rng.normal(size=(len(y), 13)) + y[:, None] * np.c_[np.ones(12), slopes][states]
    many = evaluate(LIFE(conditional=True), X, y, states=states)
    assert many.verdict == "helps"
    assert "higher in 12 of 12 states" in many.conclusion
    life = LIFE().fit(X, y, states=states)
    assert life.n_components_ == many.recommended_k
    assert "held-out states score better" in life.summary_
    assert life.held_out_.features == pytest.approx(many.scores[0].life.mean)
    assert not life.held_out_.optimistic


def test_a_shortcut_that_holds_everywhere_is_dropped_and_its_cost_is_given():
    found = advise(make_planted(n_states=5, rows=800, supervised=True, seed=0))
    assert (found.verdict, found.recommended_k) == ("stable", 5)
    assert found.scores[0].gain.high < 0
    assert "helps in the states seen so far" in found.grounds


def test_dependent_features_that_are_most_of_all_are_kept_with_a_caveat():
    found = advise(make_planted(4, 6, n_states=5, rows=800, supervised=True, seed=0))
    assert (found.verdict, found.recommended_k) == ("keep_everything", None)
    assert "k = 4 hides the state" in found.conclusion


@pytest.mark.parametrize(("n_states", "rows"), [(3, 60), (6, 200), (40, 30)])
def test_noise_alone_recommends_nothing(n_states, rows):
    states, lucky = np.repeat(range(n_states), rows), 0
    for seed in range(8):
        rng = np.random.default_rng(seed)
        y = rng.integers(0, 2, len(states))
        X = rng.normal(size=(len(y), 8)) + 0.05 * y[:, None]
        found = evaluate(LIFE(conditional=True), X, y, states=states, folds=4)
        assert found.verdict == "keep_everything"
        lucky += found.life.mean.max() > found.raw.mean[0] + 0.005
    assert lucky >= 2  # so taking the best k would have been wrong


def test_no_rival_is_praised_for_luck_on_a_few_rows():
    for seed in range(4):
        rng = np.random.default_rng(seed)
        X, y = rng.normal(size=(120, 40)), rng.integers(0, 3, 120)
        assert "simpler" not in evaluate(LIFE(), X, y, states=np.arange(120) % 4).conclusion


def test_what_a_rank_cut_gains_is_no_credit_to_life():
    rng, y = np.random.default_rng(0), np.arange(400) % 2
    X = rng.normal(size=(400, 200)) + 0.2 * y[:, None]
    X[:, :4] = 3 * rng.normal(size=(400, 4)) + 3 * y[:, None]
    X[:, 4:] -= 0.2 * y[:, None]
    found = evaluate(LIFE(conditional=True, rank=4), X, y, states=np.arange(400) // 50)
    assert found.life.mean[-1] > found.raw.mean[0] + 0.03
    assert "all the features within the rank of 4" in found.conclusion


def test_without_a_target_it_finds_the_k_that_hides_the_state():
    found = advise(make_planted(n_stable=4, n_shifting=3, n_states=6, rows=800, seed=0))
    assert (found.verdict, found.recommended_k, found.metric) == ("stable", 4, None)
    assert found.to_dict()["methods"]["raw"][0]["mean"] is None


def test_two_states_are_scored_but_decide_nothing():
    found = advise(make_planted(4, 6, n_states=2, rows=500, supervised=True, seed=0))
    assert (found.verdict, found.recommended_k) == ("undecided", None)
    assert "third state" in found.conclusion
    assert found.raw.mean[0] > 0.8


def test_a_simpler_method_that_wins_is_named():
    rng, states = np.random.default_rng(0), np.repeat(range(12), 200)
    y = rng.integers(0, 2, len(states))
    X = rng.normal(size=(len(y), 3)) + y[:, None] + 2 * rng.normal(size=(12, 3))[states]
    found = evaluate(LIFE(conditional=True), X, y, states=states)
    assert "each state centred" in found.conclusion


@pytest.mark.parametrize("life", [LIFE(conditional=True), LIFE(), LIFE(conditional=True, rank=64)])
def test_on_the_gas_data_it_keeps_everything(shared_data, life):
    gas = pd.read_parquet(shared_data / "gas")
    found = evaluate(life, gas.drop(columns=["batch", "gas"]), gas["gas"], states=gas["batch"])
    assert found.conclusion.startswith("Keep everything.")


def test_the_benchmark_of_advice_runs(capsys):
    advice.main(["--quick"])
    assert "| 3s, 16 states of 1,000 rows | " in capsys.readouterr().out
