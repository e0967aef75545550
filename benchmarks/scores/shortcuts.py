"""Accuracy on images with a shortcut: the worst of three tests, where it is reversed, at chance
and aligned."""

from __future__ import annotations

from functools import partial

import numpy as np
from sklearn.linear_model import LogisticRegression

from benchmarks.accuracy.images import TESTS, read_tasks
from lifestream import LIFE

TASKS = {"colored_mnist": "Colored MNIST"}
CASES = list(TASKS)
SEED = 100


def figures(learn, folder, case):
    make = read_tasks(folder / "images")[0][TASKS[case]]
    predict = learn(make(seed=SEED))
    tests = (make(seed=SEED, test_agreement=agreement) for agreement in TESTS.values())
    return {"worst": min(100 * np.mean(predict(test.X_test) == test.y_test) for test in tests)}


def plain(problem):
    return LogisticRegression(max_iter=300).fit(problem.X, problem.y).predict


def on_features(problem):
    life = LIFE().fit(problem.X, problem.y, states=problem.states)
    model = LogisticRegression(max_iter=300).fit(life.transform(problem.X), problem.y)
    return lambda X: model.predict(life.transform(X))


METHODS = {"plain": partial(figures, plain), "lifestream features": partial(figures, on_features)}
