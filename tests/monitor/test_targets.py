"""Conditional models, checked with and without targets."""

import numpy as np
import pytest

from lifestream import LIFE, DataError
from tests.monitor.worlds import KEPT, MIXING, draw


def labelled(rng, numeric, rows=1000, tilt=0.0, effect=2.0, **fault):
    """`tilt` moves the target's own distribution, and `effect` is its pull on a stable feature."""
    y = rng.normal(2 * tilt, 1, rows) if numeric else (rng.random(rows) < 0.5 + tilt).astype(int)
    return draw(rng, rows, **fault) + np.outer(effect * y, MIXING[0]), y


def fit(numeric, **settings):
    rng = np.random.default_rng(0)
    X, y = map(np.concatenate, zip(*(labelled(rng, numeric) for _ in range(8)), strict=True))
    return LIFE(KEPT, conditional=True, **settings).fit(X, y, states=np.repeat(np.arange(8), 1000))


@pytest.fixture(scope="module")
def models():
    return {numeric: fit(numeric) for numeric in (False, True)}


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.mark.parametrize("numeric", [False, True])
class TestEitherKind:
    def test_a_change_in_the_target_is_drift_only_when_it_is_not_given(self, models, rng, numeric):
        X, y = labelled(rng, numeric, tilt=0.45)
        given, blind = (models[numeric].check(X, target).states["new"] for target in (y, None))
        assert (given.verdict, given.conditional) == ("absorbed", True)
        assert (blind.verdict, blind.conditional, blind.perturbation) == ("drift", False, None)
        assert "have no target" in blind.notes[0]

    def test_rows_without_targets_are_still_judged(self, models, rng, numeric):
        calm, moved = (labelled(rng, numeric, shift=shift)[0] for shift in (0, 2))
        assert [models[numeric].check(X).verdict for X in (calm, moved)] == ["absorbed", "drift"]

    def test_a_changed_relation_shows_only_with_targets(self, models, rng, numeric):
        X, y = labelled(rng, numeric)
        assert models[numeric].check(X, -y if numeric else 1 - y).verdict == "drift"
        assert models[numeric].check(X).verdict == "absorbed"

    def test_a_denoised_model_is_checked_alike(self, rng, numeric):
        life = fit(numeric, rank=6)
        calm, moved = (life.check(*labelled(rng, numeric, shift=shift)) for shift in (0, 1))
        assert (calm.verdict, calm.refit_advised, moved.verdict) == ("absorbed", False, "drift")


def test_a_state_of_one_class_is_harmless(models, rng):
    X, y = labelled(rng, False, tilt=0.5)
    assert models[False].check(X, y).verdict == "absorbed"


@pytest.mark.parametrize(("strangers", "conditional"), [(10, True), (300, False)])
def test_new_classes_are_named(models, rng, strangers, conditional):
    X, y = labelled(rng, False)
    y[np.flatnonzero(y == 1)[:strangers]] = 7
    found = models[False].check(X, y).states["new"]
    assert (found.moved, found.conditional) == ((), conditional)
    assert found.performance.too_low is not conditional  # it gets no row of a new class right
    assert "new classes, '7'" in found.notes[0]


def test_another_number_of_targets_is_refused(models, rng):
    X, y = labelled(rng, True)
    with pytest.raises(DataError, match="learned from 1 numeric"):
        models[True].check(X, np.column_stack([y, y**2]))
