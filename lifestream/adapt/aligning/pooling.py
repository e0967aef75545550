"""Learning an alignment: what states are moved onto, and how."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from lifestream.adapt.aligning.alignment import FEWEST_TO_ALIGN, Alignment, Types
from lifestream.adapt.aligning.clustering import Clustering, cluster, two_way
from lifestream.adapt.aligning.design import Design, learn_design
from lifestream.adapt.aligning.kinship import akin, groups, narrowed
from lifestream.adapt.aligning.settings import AlignSettings
from lifestream.adapt.linear import power, scales_of
from lifestream.adapt.matching import Match, Shape, matched
from lifestream.adapt.prediction.examples import Quota
from lifestream.adapt.prediction.predictor import Predictor
from lifestream.core.arrays import Array
from lifestream.core.errors import DataError
from lifestream.core.states import States, Summary
from lifestream.core.wording import listed
from lifestream.heldout.folds import shuffled
from lifestream.heldout.rows import has_rows, rows_of
from lifestream_storage.messages import Message, Option

_MOST_STATES, _MOST_ROWS, _MOST_VALUES = 40, 8192, 2**22


def learn_alignment(
    states: States,
    settings: AlignSettings,
    preserved: Sequence[int] = (),
    predictor: Predictor | None = None,
) -> Alignment:
    """The pool of these states.

    Parameters
    ----------
    preserved
        The features that are covariates. They and their effects are left in place.
    predictor
        Of the states' target, whose effects are then left in place too.
    """
    if settings.reference is not None and settings.reference not in states.rows:
        known = f" names no learning state. They are {listed(states.rows)}."
        raise DataError(Message(Option("reference", settings.reference), known))
    kinds = states.total(_width_and_target)
    width = next(iter(kinds.values()))[0]
    if len(preserved) == width:
        raise DataError("Every column is a covariate, so there is nothing to align.")
    guarded = settings.mix == "auto"
    predictor = predictor if guarded else None
    if predictor:
        states = states.only(
            name for name, (_, labelled) in kinds.items() if labelled or name == settings.reference
        )
    classes = predictor.task.classes if predictor else ()
    design = learn_design(states, width, preserved, classes, predictor is not None)

    onto = states if settings.reference is None else states.only([settings.reference])
    goal = _goal(onto, design)
    found = Alignment("means", design, (goal,), guarded, {}, settings.reference, None, predictor)

    usable = [name for name, rows in states.rows.items() if rows >= FEWEST_TO_ALIGN]
    if len(usable) > _MOST_STATES:
        usable = sorted(shuffled(states.only(usable)), key=lambda name: name != settings.reference)
    names = sorted(usable[:_MOST_STATES])
    simplest: Match = "scales"
    if len(names) > 1:
        some = states.only(names)
        each = Quota.of(some.rows.values(), min(_MOST_ROWS, max(_MOST_VALUES // width, 1024))).state
        shapes, samples = some.total(partial(_shape_and_rows, design, each), samples=True)
        if guarded and not predictor:
            found, simplest = _by_kinship(found, states, dict(sorted(shapes.items())), samples)
        else:
            simplest = _simplest_match(list(shapes.values()))
    return replace(found, match=simplest if settings.match == "auto" else settings.match)


def _by_kinship(
    found: Alignment, states: States, shapes: Mapping[str, Shape], samples: Mapping[str, Array]
) -> tuple[Alignment, Match]:
    """The alignment with its types of rows, or else its groups of states, and the match to use."""
    names = sorted(samples)
    if len(names) > 1 and found.reference in (None, *names):
        rows = [samples[name] for name in names]
        if clustering := cluster(rows, [shapes[name] for name in names]):
            types = _types(clustering, names, rows, found.reference)
            # Types differ in spread, so scales are matched only if all states share their types.
            return replace(found, types=types), "scales" if clustering.shared else "means"
    names = list(shapes)
    group = groups(len(names), lambda i, j: akin(shapes[names[i]], shapes[names[j]]))
    found = replace(found, homes=dict(zip(names, group.tolist(), strict=True)))
    if not group.any():
        return found, _simplest_match(list(shapes.values()))
    members = [[name for name in names if found.homes[name] == g] for g in range(group.max() + 1)]
    goals = tuple(
        found.goals[0] if found.reference in own else _goal(states.only(own), found.design)
        for own in members
    )
    return replace(found, goals=goals), "means"


def _width_and_target(name: str, summary: Summary) -> dict[str, tuple[int, bool]]:
    return {name: (summary.moments.n_features, summary.moments.labelled)}


def _without_effects(design: Design, summary: Summary) -> Shape:
    """A state without the effects of its covariates and target."""
    shape = Shape.of(design.residuals(Summary(summary.moments)).moments)
    if len(design.effects) and summary.moments.labelled:
        return design.given(shape, design.target_of(summary.moments), -1)
    return shape


def _shape_and_rows(
    design: Design, most_rows: int, name: str, summary: Summary
) -> tuple[dict[str, Shape], dict[str, Array]]:
    rows = {}
    if has_rows(summary):
        rows[name] = np.array(rows_of(design.residuals(summary)).features[:most_rows], float)
    return {name: narrowed(_without_effects(design, summary))}, rows


def _sums(design: Design, name: str, summary: Summary) -> tuple[float, Array, Array]:
    shape = _without_effects(design, summary)
    return shape.count, shape.count * shape.mean, shape.count * shape.covariance


def _goal(states: States, design: Design) -> Shape:
    count, sums, scatter = states.total(partial(_sums, design))
    return Shape(count, sums / count, scatter / count)


def _simplest_match(shapes: Sequence[Shape]) -> Match:
    """The simplest match that leaves under a tenth of the states' squared distance from the pool.

    A covariance is only matched where a typical state has ten rows for each column.
    """
    counts = np.array([shape.count for shape in shapes])
    pool = Shape(
        counts.sum(),
        np.average([shape.mean for shape in shapes], 0, counts),
        sum(shape.count * shape.covariance for shape in shapes) / counts.sum(),
    )
    matches: list[Match] = ["means", "scales"]
    if np.median(counts) >= 10 * len(pool.mean):
        matches.append("covariance")

    def moved(shape: Shape, match: Match) -> float:
        """The mean squared distance that the state's rows move, in standard deviations."""
        onto = matched(shape, pool, match)
        change = (onto.matrix - np.eye(len(pool.mean))) / pool.scale
        shift = (onto(shape.mean) - shape.mean) / pool.scale
        return float(shift @ shift + np.sum(change * (shape.covariance @ change)))

    amounts = [counts @ [moved(shape, match) for shape in shapes] for match in matches]
    # However far the means lie apart, a tenth of a standard deviation in each column matters.
    slack = min(0.1 * max(amounts), 0.01 * counts.sum() * len(pool.mean))
    return next(
        m for m, amount in zip(matches, amounts, strict=True) if amount >= max(amounts) - slack
    )


def _types(
    clustering: Clustering, names: Sequence[str], samples: Sequence[Array], reference: str | None
) -> Types:
    """The mixture's components in the columns themselves."""
    memberships, mixture = clustering.memberships, clustering.mixture
    counts = np.array([weights.sum(axis=0) for weights in memberships])
    sums = np.array([w.T @ rows for w, rows in zip(memberships, samples, strict=True)])
    offsets = np.array([rows.mean(axis=0) for rows in samples])
    for number in np.unique(clustering.group):
        own = clustering.group == number
        offsets[own] -= np.average(offsets[own], 0, counts[own].sum(axis=1))
    for _ in range(10):
        means, offsets, centres = two_way(sums, counts, offsets)
    residuals = [x - w @ c for x, w, c in zip(samples, memberships, centres, strict=True)]
    if reference is not None:
        i = names.index(reference)
        means, residuals = centres[i], residuals[i : i + 1]
    R, X = np.vstack(residuals), np.vstack(samples)
    scale = scales_of(X.mean(axis=0), np.diag(X.var(axis=0)))
    turn = mixture.axes.weights * scale[:, None]
    back = power(turn.T @ turn, -0.5)
    within = Shape(len(R), X.mean(axis=0), R.T @ R / len(R))
    return Types(mixture, means, within, back, dict(zip(names, clustering.offsets, strict=True)))
