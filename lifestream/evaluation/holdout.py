"""The evaluation: hold states out, refit without them, and score them across k."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil

import numpy as np

from lifestream.core.arrays import Array
from lifestream.core.errors import DataError
from lifestream.core.remarks import CONFOUNDED
from lifestream.core.sample import Sample
from lifestream.core.selection import widest_gap
from lifestream.core.settings import Settings, state_priors
from lifestream.core.solver import solve
from lifestream.core.states import States, Summary
from lifestream.core.survey import survey
from lifestream.core.wording import listed
from lifestream.evaluation.folds import Reference, Scores, learn_fold
from lifestream.evaluation.recommendation import recommend
from lifestream.evaluation.results import Curve, Evaluation
from lifestream.evaluation.rows import has_rows, rows_of

MOST_KS = 32
_REFERENCE_ROWS = 3072


def count_folds(states: int, folds: int | None = None) -> int:
    """By default ten, or five where there are so many states that each fold is like the next."""
    if folds is not None and not (isinstance(folds, int | np.integer) and folds >= 2):
        raise DataError(f"The number of folds must be a whole number from 2, not {folds!r}.")
    count = min(states, folds or (10 if states <= 100 else 5))
    return states if states - ceil(states / count) < 2 else count  # a refit needs two states


def evaluate_states(
    states: States,
    settings: Settings,
    folds: int | None = None,
    on_fold: Callable[[int], object] = int,
) -> Evaluation:
    """Score LIFE and its rivals on states that they did not learn from.

    It costs one fit per fold and one more. Memory holds a few features² matrices, a few thousand
    rows and each state's scores. `on_fold(1)` is called as each fold ends.
    """
    model = solve(states, settings)
    names, rank = list(states.rows), model.pool.rank
    count = count_folds(len(names), folds)
    automatic = model.independent or min(widest_gap(model.eigenvalues), rank)
    ks = _grid(rank, {model.k, automatic})
    priors = state_priors(settings, states.rows)
    glimpses = states.total(partial(_glimpse, priors), samples=True)
    reference = _reference(glimpses, settings.conditional)

    # Dealt at random, as names in order often follow a cycle, such as the days of the week.
    dealt = np.random.default_rng(0).permutation(len(names)) % count
    scores: Scores = {}
    variances: dict[str, list[Array]] = {}
    for number in range(count):
        held = [name for name, fold in zip(names, dealt, strict=True) if fold == number]
        rest = states.only(set(names) - set(held))
        try:
            refit = (
                model if len(names) == 2 else solve(rest, replace(settings, n_components="auto"))
            )
        except DataError as error:
            raise DataError(f"With {listed(held)} held out, the fit fails. {error}") from None
        fold = learn_fold(refit, rest, ks, reference)
        scores |= states.only(held).total(fold, samples=True)
        for method, features in fold.methods.items():
            variances.setdefault(method, []).append(features.variance)
        erased = fold.methods.get("erased")
        everything, remaining = fold.methods["centred"].ks[0], erased.ks[0] if erased else 0
        on_fold(1)

    def curve(method: str, own: Sequence[int], part: slice = slice(None)) -> Curve:
        task, guess = np.stack([np.array(scores[name][method]) for name in names], 1)[..., part]
        return Curve(tuple(own), task, guess, np.mean(variances[method], axis=0)[part])

    everything = max(everything, rank)
    life, raw = curve("life", ks), curve("pca", [everything], slice(-1, None))
    labelled = [name for name in names if glimpses[name].labelled]
    scored = bool(np.isfinite(raw.scores).any())
    classes = any(glimpse.rows.labels is not None for glimpse in glimpses.values())
    confounding = model.confounding
    if scored and not settings.conditional:
        some = states.only(labelled)
        confounding = survey(some, state_priors(settings, some.rows), True).confounding
    draft = Evaluation(
        verdict="undecided",
        recommended_k=None,
        conclusion="",
        metric=("accuracy" if classes else "r2") if scored else None,
        settings=settings,
        fitted_k=model.k,
        states=tuple(names),
        rows=sum(states.rows.values()),
        folds=count,
        confounding=confounding if scored else None,
        simulated=tuple(name for name in names if not glimpses[name].real),
        life=life,
        pca=curve("pca", ks, slice(-1)),
        raw=raw,
        centred=curve("centred", [everything]),
        erased=curve("erased", [remaining]) if len(variances.get("erased", ())) == count else None,
    )
    return replace(recommend(draft, automatic), notes=_notes(draft, labelled))


@dataclass(frozen=True, eq=False)
class _Glimpse:
    rows: Sample
    """The state's share of the reference."""
    mean: Array
    labelled: bool
    real: bool


def _glimpse(priors: Mapping[str, float], name: str, summary: Summary) -> dict[str, _Glimpse]:
    moments, rows = summary.moments, rows_of(name, summary)
    # No state may have so little of the reference that none is left when a large one is held out.
    share = max(priors[name], 0.25 / len(priors))
    picked = rows[np.arange(min(ceil(share * _REFERENCE_ROWS), len(rows)))]
    mean = moments.mean[: moments.n_features]
    return {name: _Glimpse(picked, mean, moments.labelled, has_rows(summary))}


def _reference(glimpses: Mapping[str, _Glimpse], conditional: bool) -> Reference:
    names = sorted(glimpses)
    samples = [glimpses[name].rows for name in names]
    sizes = [len(sample) for sample in samples]

    def joined(part: str) -> np.ndarray | None:
        parts = [getattr(sample, part) for sample in samples]
        return np.concatenate(parts) if conditional and parts[0] is not None else None

    keys, features = (
        np.concatenate([getattr(s, p) for s in samples]) for p in ("keys", "features")
    )
    return Reference(
        Sample(keys, features, joined("labels"), joined("targets")),
        np.repeat(np.array(names, object), sizes),
        np.repeat([glimpses[name].mean for name in names], sizes, axis=0),
    )


def _grid(rank: int, wanted: set[int]) -> list[int]:
    """Every k, or a choice that is dense at both ends, where one direction matters most."""
    if rank <= MOST_KS:
        return list(range(1, rank + 1))
    steps = np.round(np.geomspace(1, rank / 8, 7)).astype(int)
    even = np.round(np.linspace(1, rank, MOST_KS // 2 + 1)).astype(int)
    chosen = {*steps.tolist(), *(rank - steps).tolist(), *even.tolist(), *wanted}
    return sorted(k for k in chosen if 1 <= k <= rank)


def _notes(found: Evaluation, labelled: Sequence[str]) -> tuple[str, ...]:
    notes = []
    if found.confounding is not None and found.confounding > CONFOUNDED:
        notes.append(
            f"The target is confounded with the state, which explains {found.confounding:.0%} of "
            "its variation. Removing the state may remove signal, and a held-out state may have "
            "targets that the others never show, so read the task scores with care."
        )
    if found.simulated:
        what = "guess of the state" + (" and the accuracy" if found.metric == "accuracy" else "")
        notes.append(
            f"Measuring the {what} needs rows, but {listed(found.simulated)} came as summaries. "
            "For those the figures are estimates from Gaussian rows with the same moments, and the "
            "guess errs high where a state has few rows."
        )
    if labelled and not found.metric:
        notes.append("There is no task score: it needs a varying target in at least two states.")
    elif labelled and (bare := sorted(set(found.states) - set(labelled))):
        notes.append(f"No task score for {listed(bare)}, where rows lack the target.")
    if found.metric and not found.settings.conditional:
        notes.append(
            "These features ignore the target, so a change in its balance counts as dependence. "
            "For features that feed a predictor, try a conditional fit."
        )
    return tuple(notes)
