"""What a whole fit owes to its one way of holding states out."""

import numpy as np
import pytest

from lifestream import LIFE, LIFEClassifier, evaluate

pytestmark = pytest.mark.filterwarnings("ignore::lifestream.LifestreamWarning")


def sites(shares, states=8, rows=120):
    rng = np.random.default_rng(0)
    site = np.repeat(np.arange(states), rows)
    y = rng.choice(len(shares), len(site), p=shares)
    X = 1.5 * np.eye(4)[y] + 0.5 * rng.normal(size=(states, 4))[site]
    return X + rng.normal(size=X.shape), y, site


@pytest.mark.parametrize(
    ("shares", "metric"),
    [([0.5, 0.5], "accuracy"), ([0.78, 0.22], "roc_auc"), ([0.8, 0.1, 0.1], "balanced_accuracy")],
)
def test_every_part_of_a_fit_reports_one_metric(shares, metric):
    X, y, site = sites(shares, states=4, rows=400)
    assert evaluate(LIFE(), X, y, states=site).metric == metric
    assert LIFEClassifier().fit(X, y, site).expected_.metric == metric


def test_names_and_orders_change_no_score():
    X, y, site = sites([0.5, 0.5])
    rng = np.random.default_rng(1)
    names, rows = rng.permutation(8), rng.permutation(len(X))
    usual = evaluate(LIFE(), X, y, states=site)
    other = evaluate(LIFE(), X[rows, ::-1], y[rows], states=names[site[rows]])
    assert other.life.scores[names] == pytest.approx(usual.life.scores)
    assert other.raw.scores[names] == pytest.approx(usual.raw.scores)
