"""What is remembered of one state, in sums whose size does not grow with its rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from lifestream.adapt.prediction.examples import Examples, mixed, thinned
from lifestream.adapt.prediction.predictor import Predictor, Rule
from lifestream.adapt.prediction.residuals import Correction, Residuals
from lifestream.core.arrays import Array, Rows
from lifestream.core.errors import DataError
from lifestream.core.summarising.small_groups import SMALLEST_GROUP

_STAND_INS, _AT_ONCE, _LEARNING_ROWS = 256, 2048, 2**14


@dataclass(frozen=True, eq=False)
class Memory:
    """A group is a state's rows of one class, or those with a number, or those without a label.

    Sums would give back a group of one or two rows, so those wait outside them, to be `rounded`.
    """

    groups: Array
    """The rows of each group that are in the sums. The unlabelled ones come last."""
    products: Array
    """Over all rows, `[1 a]ᵀ[1 z]`, for the standardised row `z` and its leading axes `a`."""
    squares: Array
    waiting: Array
    """For each row, its features, its `y` or NaN, and its weight."""
    labels: Array | None = None
    """`Residuals.sums`."""
    fitted: Array | None = None
    fitted_labels: float = 0.0
    """In place of the sums of a learning state's labels, the weights that they gave."""

    @classmethod
    def empty(cls, predictor: Predictor) -> Memory:
        axes, width = len(_residuals(predictor).frequencies), predictor.frame.width
        classes = len(predictor.task.classes)
        waiting = np.zeros((0, width + (1 if classes else predictor.width) + 1))
        groups = np.zeros(max(classes, 1) + 1)
        return cls(groups, np.zeros((1 + axes, 1 + width)), np.zeros(width), waiting)

    def after(self, predictor: Predictor, X: Array, y: Array, weights: Array) -> Memory:
        """With these rows too. `X` has been through the frame, and `y` is as in `Examples`."""
        rows = np.vstack([self.waiting, np.column_stack([X, y, weights])[weights > 0]])
        y = rows[:, X.shape[1] : -1]
        groups = np.where(np.isnan(y).any(axis=1), -1, y[:, 0] if predictor.task.classes else 0)
        groups = groups.astype(np.intp) % len(self.groups)
        sizes = self.groups + np.bincount(groups, minlength=len(self.groups))
        sizes *= sizes >= SMALLEST_GROUP
        ready = sizes[groups] > 0
        return replace(self, groups=sizes, waiting=rows[~ready])._with(predictor, rows[ready])

    def rounded(self, predictor: Predictor) -> Memory:
        """With the waiting rows moved to whole standard deviations, so that it can be shared."""
        residuals, rows = _residuals(predictor), self.waiting.copy()
        centre, step = residuals.limits.centre, residuals.limits.scale
        if not predictor.task.classes:
            centre, step = np.append(centre, residuals.centre), np.append(step, residuals.units)
        rows[:, : len(step)] = centre + step * np.round((rows[:, : len(step)] - centre) / step)
        return replace(self, waiting=rows)

    def rule(self, predictor: Predictor, batch: Examples) -> Rule:
        """For a batch of this state. Gaussian rows with their moments stand in for earlier ones."""
        whole, residuals = self._with(predictor, self.waiting), _residuals(predictor)
        if not whole.products[0, 0]:
            return predictor.rule(batch)
        earlier, sums = whole._stand_ins(residuals, predictor.views.sampled_rows), whole.labels
        rows = Examples.stacked([batch, earlier])
        if self.fitted is not None:
            X, size = earlier.X, len(self.fitted)
            alone = predictor.rule().of(X)
            usual = residuals.sums(X, alone, alone, np.full(len(X), self.fitted_labels / len(X)))
            precision = usual[:size, :size] + np.diag(1 / residuals.variances)
            usual[:size, size:] = precision @ self.fitted
            sums = usual if sums is None else sums + usual
        rule = predictor.rule(rows)
        if sums is None:
            return rule
        start = suggested(rule, rows)
        change = residuals.posterior(sums, start) - start
        return replace(rule, correction=Correction(residuals, change, sums[0, 0]))

    def _with(self, predictor: Predictor, rows: Array) -> Memory:
        residuals, width = _residuals(predictor), len(self.squares)
        if not len(rows):
            return self
        X, y, weights = rows[:, :width], rows[:, width:-1], rows[:, -1]
        Z, ones, labels = residuals.limits(X), np.ones((len(X), 1)), self.labels
        leading = np.hstack([ones, residuals.leading(Z)]) * weights[:, None]
        if (known := ~np.isnan(y).any(axis=1)).any():
            new = label_sums(predictor, X[known], y[known], weights[known])
            labels = new if labels is None else labels + new
        products = self.products + leading.T @ np.hstack([ones, Z])
        return replace(
            self, products=products, squares=self.squares + weights @ Z**2, labels=labels
        )

    def _stand_ins(self, residuals: Residuals, most: int) -> Examples:
        """They count as no more than `most` rows, so that a large batch speaks for itself."""
        count, means = self.products[0, 0], self.products / self.products[0, 0]
        mean, crossed = means[0, 1:], means[1:, 1:] - means[1:, :1] * means[0, 1:]
        sizes, axes = np.linalg.eigh(residuals.leading(crossed))
        loadings = axes / np.sqrt(np.abs(sizes) + 1 / count) @ axes.T @ crossed
        rest = (self.squares / count - mean**2 - np.sum(loadings**2, axis=0)).clip(1e-9)
        noise = np.random.default_rng(0).standard_normal((_STAND_INS // 2, sum(crossed.shape)))
        noise /= np.sqrt(np.mean(noise**2, axis=0))
        Z = noise[:, : len(axes)] @ loadings + noise[:, len(axes) :] * np.sqrt(rest)
        X = residuals.limits.centre + residuals.limits.scale * (mean + np.vstack([Z, -Z]))
        keys, ones = mixed(np.arange(len(X), dtype=np.uint64)), np.ones(len(X))
        return Examples(
            keys, X, 0 * X[:, :1], np.zeros(len(X), int), ones * min(count, most) / len(X), ones
        )


def learning_states(predictor: Predictor, sample: Examples) -> Iterator[tuple[int, Memory]]:
    """Each learning state's number and memory. It is small, and has no sums of its labels.

    Its moments are rounded, or a small group would follow from them and those of all rows. So
    are its weights, to within their standard errors.
    """
    residuals, empty = _residuals(predictor), Memory.empty(predictor)
    sample = thinned(sample, max(_LEARNING_ROWS, 64 * (sample.states.max() + 1)), 0)
    for state, at in sample.by_state():
        memory = empty.after(predictor, sample.X[at], sample.y[at], sample.copies[at])
        memory = memory._with(predictor, memory.rounded(predictor).waiting)
        assert memory.labels is not None
        products, count = memory.products.round(), float(memory.labels[0, 0])
        products[0, 0], fitted = count, residuals.posterior(memory.labels)
        precision = memory.labels.diagonal()[: len(fitted)] + 1 / residuals.variances
        step = 2 ** np.floor(np.log2(precision[:, None] ** -0.5 / 2))
        rounded = replace(empty, products=products, squares=memory.squares.round())
        yield state, replace(rounded, fitted=step * np.round(fitted / step), fitted_labels=count)


def label_sums(predictor: Predictor, X: Array, y: Array, weights: Array) -> Array:
    """`Residuals.sums` of labelled rows that have been through the frame."""
    residuals, alone = _residuals(predictor), predictor.rule().of
    truth: Rows = y == np.arange(predictor.width) if predictor.task.classes else y
    pieces = (slice(start, start + _AT_ONCE) for start in range(0, len(X), _AT_ONCE))
    size = len(residuals.variances) + predictor.width
    sums = (residuals.sums(X[at], alone(X[at]), truth[at], weights[at]) for at in pieces)
    return sum(sums, np.zeros((size, size)))


def suggested(rule: Rule, rows: Examples) -> Array:
    """`δ`: the weights that best mimic what adapting does to these rows."""
    residuals, alone = _residuals(rule.predictor), rule.predictor.rule().of(rows.X)
    weights = rows.weights * len(rows) / rows.weights.sum()
    return residuals.posterior(residuals.sums(rows.X, alone, rule.of(rows.X), weights))


def _residuals(predictor: Predictor) -> Residuals:
    if predictor.residuals is None:
        raise DataError("This model was fitted by an earlier release. Fit it again to update it.")
    return predictor.residuals
