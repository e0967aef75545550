import numpy as np
import pandas as pd
import pytest

from lifestream import LIFE, DataError

pytestmark = pytest.mark.filterwarnings("ignore::lifestream.LifestreamWarning")


@pytest.fixture(scope="module")
def faults():
    """Correlated columns in unlike units. State b offsets c2, and state d adds noise to c4."""
    rng, states = np.random.default_rng(0), np.repeat(list("abcde"), 3000)
    X = rng.normal(size=(len(states), 6)) + 1.5 * rng.normal(size=(len(states), 1))
    X[states == "b", 2] += 4
    X[states == "d", 4] += 1.2 * rng.normal(size=3000)
    return pd.DataFrame(X * np.geomspace(1e3, 1e-3, 6)).add_prefix("c"), states


def test_each_fault_is_traced_to_its_state_column_and_kind(faults):
    X, states = faults
    offset, noise = LIFE().fit(X, states=states).explain().directions
    assert (offset.number, noise.number) == (6, 5)
    assert offset.states["b"] > 0.5
    assert offset.columns["c2"] > 0.95
    assert noise.states["d"] > 0.5
    assert noise.columns["c4"] > 0.9
    assert offset.of_means > 0.98 > 0.05 > noise.of_means
    assert "'b'" in str(offset)


def test_the_shares_are_those_of_each_states_divergence_from_the_pool(faults):
    X, states = faults
    life = LIFE(1, shrinkage=0).fit(X[["c2"]], states=states)
    z, expected = X["c2"].to_numpy(), {}
    for name in "abcde":
        own = z[states == name]
        gap, a, b = (own.mean() - z.mean()) ** 2, own.var(), z.var()
        expected[name] = ((a + gap) / b + (b + gap) / a - 2) / 2
    (direction,) = life.explain().directions
    total = sum(expected.values())
    assert direction.states == pytest.approx({s: j / total for s, j in expected.items()})
    assert direction.dependence == pytest.approx(life.dependence_)
    assert direction.kept


def test_a_conditional_model_blames_the_column_whose_link_to_the_target_changes():
    rng, states = np.random.default_rng(0), np.repeat(range(4), 2000)
    y = rng.integers(0, 2, len(states))
    X = rng.normal(size=(len(y), 4)) + y[:, None]
    X[:, 3] += np.where(states == 2, -2, 0) * (2 * y - 1)
    found = LIFE(conditional=True).fit(np.c_[X, X[:, 0] * 0], y, states=states).explain()
    assert next(iter(found.states)) == "2"
    assert found.columns["x3"] > 0.95
    assert found.columns["x4"] == 0


def test_nothing_is_blamed_for_noise():
    X, states = np.random.default_rng(0).normal(size=(3000, 5)), np.arange(3000) % 3
    found = LIFE().fit(X, states=states).explain()
    assert found.to_dict() == {"directions": [], "states": {}, "columns": {}}
    with pytest.raises(DataError, match="paper"):
        LIFE(2, method="paper").fit(X, states=states).explain()
    with pytest.raises(DataError, match="directions must"):
        LIFE().fit(X, states=states).explain(0)
