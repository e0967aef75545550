"""Hidden Markov models with known, many-peaked emission densities on [0, 1]."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import stats
from scipy.optimize import linear_sum_assignment

Floats = NDArray[np.float64]
Integers = NDArray[np.intp]


@dataclass(frozen=True)
class Planted:
    """Each state emits a mixture of three Beta densities."""

    transition: Floats
    """Row `i` is the distribution of the state after `i`."""
    weights: Floats
    alpha: Floats
    beta: Floats

    @classmethod
    def draw(cls, states: int, rng: np.random.Generator) -> Planted:
        means = rng.permutation(np.linspace(0.08, 0.92, 3 * states)).reshape(states, 3)
        concentration = rng.uniform(60, 200, (states, 3))
        jumps = rng.random((states, states))
        return cls(
            0.6 * np.eye(states) + 0.4 * jumps / jumps.sum(axis=1, keepdims=True),
            rng.dirichlet([4, 4, 4], states),
            means * concentration,
            (1 - means) * concentration,
        )

    @property
    def stationary(self) -> Floats:
        return np.linalg.matrix_power(self.transition, 1024)[0]

    def sample(self, rows: int, rng: np.random.Generator) -> tuple[Floats, Integers]:
        """Return values and their hidden states."""
        draws = rng.random(rows)
        successors = [
            np.searchsorted(row[:-1], draws).tolist() for row in self.transition.cumsum(1)
        ]
        state = int(rng.choice(len(self.transition), p=self.stationary))
        states = np.array([state := successors[state][row] for row in range(rows)])
        peak = (rng.random((rows, 1)) > self.weights.cumsum(axis=1)[states, :-1]).sum(axis=1)
        return rng.beta(self.alpha[states, peak], self.beta[states, peak]), states

    def densities(self, values: Floats) -> Floats:
        """Return each state's density at each value, (values, states)."""
        peaks = stats.beta.pdf(values[:, None, None], self.alpha, self.beta)
        return (peaks * self.weights).sum(axis=2)


def slow_regimes(rows: int, regimes: int, stay: float, rng: np.random.Generator) -> Integers:
    """Return a Markov chain that leaves each regime after `stay` rows on average, for any other."""
    return np.cumsum((rng.random(rows) < 1 / stay) * rng.integers(1, regimes, rows)) % regimes


def beliefs(start: Floats, transition: Floats, likelihoods: Floats) -> Floats:
    """Return P(state at t | rows before t) by the textbook forward recursion."""
    result = [start]
    for likelihood in likelihoods[:-1]:
        joint = result[-1] * (likelihood + 1e-300)
        result.append(joint / joint.sum() @ transition)
    return np.array(result)


def posteriors(start: Floats, transition: Floats, likelihoods: Floats) -> Floats:
    """Return P(state at t | all rows) by the textbook backward recursion."""
    futures = [np.ones(len(start))]
    for likelihood in likelihoods[:0:-1]:
        future = transition @ (likelihood * futures[-1])
        futures.append(future / future.sum())
    joint = beliefs(start, transition, likelihoods) * likelihoods * futures[::-1]
    return joint / joint.sum(axis=1, keepdims=True)


def agreement(found: Integers, true: Integers) -> float:
    """Return the share of rows tagged rightly, under the best matching of labels."""
    table = np.zeros((found.max() + 1, true.max() + 1))
    np.add.at(table, (found, true), 1)
    return float(table[linear_sum_assignment(table, maximize=True)].sum() / len(true))
