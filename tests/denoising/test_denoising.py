from dataclasses import dataclass, field

import numpy as np
import pytest
from scipy.linalg import subspace_angles
from sklearn.decomposition import PCA

from lifestream import LIFE
from lifestream.core import denoising
from lifestream.core.settings import Settings
from lifestream.core.solver import solve
from lifestream.core.states import StatesInMemory
from lifestream.datasets import make_planted

pytestmark = pytest.mark.filterwarnings("ignore::lifestream.LifestreamWarning")

WIDTH, RANK = 48, 40
SCALES = np.arange(1, WIDTH + 1) ** -0.5
STABLE = 0.1 * SCALES * (np.arange(WIDTH) > 0)
SHORTCUT = np.eye(WIDTH)[0]


def shortcut_rows(seed, rows=3000, strengths=(0.8, 1.2), classes=2):
    """Gaussian rows whose first column follows the label, with a strength set by the state."""
    rng = np.random.default_rng(seed)
    states, y = np.arange(rows) % len(strengths), rng.integers(classes, size=rows)
    sign = 2 * y[:, None] / (classes - 1) - 1
    effect = STABLE + np.outer(np.take(strengths, states), SHORTCUT)
    return sign * effect + SCALES * rng.normal(size=(rows, WIDTH)), y, states


def leak(life, X, y):
    """What the shortcut adds to a least-squares predictor, over what the stable signal adds."""
    weights = life.components_.T @ np.linalg.lstsq(life.transform(X), y - y.mean())[0]
    return weights @ SHORTCUT / (weights @ STABLE)


def mean_leak(target_type="class", classes=2, **settings):
    found = []
    for seed in range(8):
        X, y, states = shortcut_rows(seed, 8000, (0.8, 1.2), classes)
        life = LIFE(RANK - 1, True, RANK, target_type=target_type, **settings)
        found.append(leak(life.fit(X, y, states=states), X, y))
    return np.mean(found)


def radians(first, second):
    return subspace_angles(first.T, second.T).max()


@pytest.mark.parametrize(("target_type", "classes"), [("class", 2), ("class", 3), ("numeric", 5)])
def test_shrinking_alone_stops_most_of_the_leak(monkeypatch, target_type, classes):
    monkeypatch.setattr(denoising, "LEAN", 0.0)
    monkeypatch.setattr(denoising, "WEAK", 0.0)
    raw = mean_leak(target_type, classes, shrinkage=0)
    assert raw > 0.2
    assert abs(mean_leak(target_type, classes)) < raw / 2


def test_the_lean_errs_against_the_shortcut_within_its_bound():
    assert -1.5 * denoising.MOST_LEAN < mean_leak() < 0


def test_denoising_fades_as_rows_grow():
    X, y, states = shortcut_rows(0)
    summaries = LIFE(conditional=True).fit(X, y, states=states)._summaries

    def turn(rows):
        many = StatesInMemory({n: type(s)(s.moments.weighted(rows)) for n, s in summaries.items()})
        models = (solve(many, Settings(RANK - 1, True, RANK, s)) for s in ("auto", 0))
        return radians(*(model.components for model in models))

    assert turn(1e4) > 0.02
    assert turn(1e10) < 1e-3


def test_a_faint_shortcut_is_found_below_the_noise_floor():
    X, y, states = shortcut_rows(3, strengths=(0.85, 1.15))
    life = LIFE(conditional=True, rank=RANK).fit(X, y, states=states)
    assert life.eigenvalues_[-1] - 1 < 1.5 * life.noise_floor_
    assert life.n_components_ == RANK - 1
    assert any("faint shortcut" in note for note in life.notes_)
    everything = LIFE(RANK, True, RANK).fit(X, y, states=states)
    assert abs(leak(life, X, y)) < leak(everything, X, y) / 3


def test_a_faint_shortcut_and_a_weak_unrelated_shift_are_both_dropped():
    X, y, states = shortcut_rows(3)
    X[:, 5] += 0.5 * SCALES[5] * states
    life = LIFE(conditional=True, rank=RANK).fit(X, y, states=states)
    assert life.eigenvalues_[-1] - 1 < denoising.WEAK * life.noise_floor_
    assert life.n_components_ == RANK - 2
    Z = life.transform(X)
    assert np.linalg.norm(Z[states == 1].mean(0) - Z[states == 0].mean(0)) < 0.4
    assert abs(leak(life, X, y)) < 0.5  # above 2 with everything kept


@pytest.mark.parametrize("n_states", [2, 10])
def test_identical_states_lose_nothing(n_states):
    for seed in range(15):
        X, y, states = shortcut_rows(seed, strengths=(1,) * n_states)
        assert LIFE(conditional=True, rank=RANK).fit(X, y, states=states).n_components_ == RANK


def test_a_shift_unrelated_to_the_target_costs_no_signal():
    X, y, states = shortcut_rows(0, strengths=(1, 1))
    X[:, 5] += SCALES[5] * states
    life = LIFE(conditional=True, rank=RANK).fit(X, y, states=states)
    Z = life.transform(X)
    assert life.n_components_ == RANK - 1
    assert np.linalg.norm(Z[states == 1].mean(0) - Z[states == 0].mean(0)) < 0.3
    assert np.linalg.norm(life.components_ @ SHORTCUT) > 0.95


@pytest.fixture(scope="module")
def planted():
    return make_planted(30, 6, n_states=3, rows=3000, supervised=True, seed=0)


def fit(p, X=None, order=slice(None), **settings):
    X = p.X if X is None else X
    life = LIFE(**{"n_components": 26, "conditional": True, "rank": 32} | settings)
    return life.fit(X[order], p.y[order], states=p.states[order])


def test_the_spectrum_is_untouched_and_features_stay_white(planted):
    Z = PCA(32).fit_transform(planted.X)
    denoised, plain = fit(planted, Z), fit(planted, Z, rank=None)
    np.testing.assert_allclose(denoised.eigenvalues_, plain.eigenvalues_, rtol=1e-9)
    assert radians(denoised.components_, plain.components_) > 1e-3
    V = denoised._model.eigenvectors
    np.testing.assert_allclose(V.T @ V, np.eye(32), atol=1e-12)


def test_features_are_the_same_for_every_k(planted):
    fewer, more = fit(planted, n_components=20), fit(planted, n_components=31)
    np.testing.assert_allclose(fewer.components_, more.components_[:20], atol=1e-10)


def test_row_order_and_batches_do_not_matter(planted):
    p, order = planted, np.random.default_rng(0).permutation(len(planted.X))
    batched = LIFE(26, True, 32)
    for part in np.array_split(order, 7):
        batched.partial_fit(p.X[part], p.y[part], states=p.states[part])
    for other in (batched, fit(p, order=order)):
        np.testing.assert_allclose(other.components_, fit(p).components_, atol=1e-8)


def test_rotating_and_rescaling_all_columns_does_not_matter(planted):
    turn = 7 * np.linalg.qr(np.random.default_rng(0).normal(size=(36, 36)))[0]
    turned = fit(planted, planted.X @ turn + 3)
    assert radians(turned.components_ @ turn.T, fit(planted).components_) < 1e-7


@pytest.mark.parametrize(
    "settings", [{"rank": None}, {"rank": 100}, {"rank": 36, "shrinkage": 0}], ids=str
)
def test_any_affine_map_leaves_the_features_alone_without_denoising(planted, settings):
    mixing = np.random.default_rng(0).normal(size=(36, 36))
    mixed = fit(planted, planted.X @ mixing + 3, **settings)
    assert radians(mixed.components_ @ mixing.T, fit(planted, **settings).components_) < 1e-7


@pytest.mark.parametrize("case", ["one class", "rank 1", "leaked target", "many classes", "copy"])
def test_awkward_problems_give_finite_features(case):
    X, y, states = shortcut_rows(0, 600, strengths=(0, 3))
    if case == "leaked target":
        X[:, 1] = y
    if case == "copy":
        X[:, 1] = X[:, 2]
    y = {"one class": 0 * y, "many classes": y * 15 + np.arange(600) // 40}.get(case, y)
    rank = {"rank 1": 1, "many classes": 6}.get(case, WIDTH)
    life = LIFE(conditional=True, rank=rank).fit(X, y, states=states)
    Z = life.transform(X)
    assert np.linalg.matrix_rank(Z) == life.n_components_ >= 1


def test_dropping_most_directions_is_remarked_on(planted):
    p = make_planted(4, 20, supervised=True, seed=0)
    notes = LIFE(conditional=True).fit(p.X, p.y, states=p.states).notes_
    assert any("drops 20 of 24" in note for note in notes)
    assert not fit(planted, n_components="auto").notes_


@dataclass(frozen=True)
class Counted(StatesInMemory):
    passes: list = field(default_factory=list)

    def total(self, term, *, samples=False):
        self.passes.append(term)
        return super().total(term, samples=samples)


@pytest.mark.parametrize(("strengths", "passes"), [((0, 2), 3), ((1, 1), 4)])
def test_only_the_search_for_a_faint_shortcut_costs_a_pass(strengths, passes):
    X, y, states = shortcut_rows(0, strengths=strengths)
    counted = Counted(LIFE(conditional=True).fit(X, y, states=states)._summaries)
    solve(counted, Settings(conditional=True, rank=RANK))
    assert len(counted.passes) == passes
