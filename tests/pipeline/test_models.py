import numpy as np
import pytest
from numpy.testing import assert_allclose

from lifestream import InputError, Store
from tests.planted import degrees, frame, mixed_rows, plain_spectrum


def test_promotion_and_repeated_rollback(store):
    for k in (1, 2, 3):
        store.fit(k)
    assert not store.fit(4, promote=False).current
    assert [(m.number, m.k, m.current) for m in store.models()] == [
        (1, 1, False),
        (2, 2, False),
        (3, 3, True),
        (4, 4, False),
    ]
    store.promote(4)
    assert [store.rollback().number for _ in range(3)] == [3, 2, 1]
    assert store.model().components.shape == (1, 6)
    with pytest.raises(InputError, match="No model was current before"):
        store.rollback()
    with pytest.raises(InputError, match="no model 9"):
        store.promote(9)


def test_the_angle_is_that_between_the_features_on_the_rows(store, data):
    X = frame(data[0])
    whole, part = store.fit(3), store.fit(3, states=["s0", "s1"])
    a, b = whole.transform(X), part.transform(X)
    assert store.compare(1).angles[0] == pytest.approx(degrees(a, b - b.mean(axis=0)))
    assert store.compare(2, 2).angles[0] < 1e-4


def test_an_export_needs_only_numpy(store, data, tmp_path):
    model = store.fit()
    model.export(tmp_path / "model.npz")
    saved, table = np.load(tmp_path / "model.npz"), frame(data[0])
    features = (table[saved["columns"]].to_numpy() - saved["mean"]) @ saved["components"].T
    assert_allclose(features, model.transform(table))


def test_named_states_leave_the_others_unchecked(store, data):
    X, states, _ = data
    model, some = store.fit(shrinkage=0, states=["s0", "s2"]), np.isin(states, ["s0", "s2"])
    assert_allclose(model.eigenvalues, plain_spectrum(X[some], states[some]))
    assert [name for name, s in store.status().states.items() if s.unchecked] == ["s1", "s3"]


@pytest.fixture
def arrived_in_reverse(tmp_path, data):
    X, states, _ = data
    store = Store(tmp_path / "reverse")
    for name in ("s3", "s2", "s1", "s0"):
        store.ingest(frame(X[states == name]), state=name)
    return store


def test_a_window_takes_the_latest_states_and_retires_the_rest(arrived_in_reverse):
    assert arrived_in_reverse.fit(window=2).states == ("s0", "s1")
    assert not any(state.unchecked for state in arrived_in_reverse.status().states.values())


def test_priors_halve_with_age(arrived_in_reverse, data):
    model = arrived_in_reverse.fit(shrinkage=0, priors="uniform", half_life=1)
    assert_allclose(model.eigenvalues, plain_spectrum(*data[:2], priors=[8, 4, 2, 1]))


def test_a_refit_leaves_drift_out_until_it_is_accepted(tmp_path):
    X, states, _ = mixed_rows(0, states=6, rows=1000)
    store, old = Store(tmp_path), states != "s5"
    store.ingest(frame(X[old], states[old]), state_column="site")
    store.fit()
    faulty = X[~old] * 5 + 20
    store.ingest(frame(faulty[:500]), state="s5")
    assert store.check().verdict == "drift"
    store.ingest(frame(faulty[500:]), state="s5")

    refit = store.fit()
    assert "s5" not in refit.states
    assert any("drifted" in note and "'s5'" in note for note in refit.notes)
    assert store.status().states["s5"].drifted == len(faulty)
    assert store.fit(accept=["s5"]).rows == len(X)
    assert store.fit().rows == len(X)
