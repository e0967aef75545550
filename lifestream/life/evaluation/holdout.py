"""The evaluation: hold states out, refit without them, and score them across k."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np

from lifestream.core.arrays import Array
from lifestream.core.settings import Settings, state_priors
from lifestream.core.states import States
from lifestream.core.subspace import nearest_to_columns, reciprocal
from lifestream.core.wording import METRICS, listed
from lifestream.heldout.bounds import Interval
from lifestream.heldout.folds import Split, score_held, split_states
from lifestream.life.decision import MOST_KS, best_k, decide, fit_model, grid, refit
from lifestream.life.evaluation.methods import TRIVIAL, TURNED, Fold, Scores, excerpt, learn_fold
from lifestream.life.evaluation.recommendation import recommend
from lifestream.life.evaluation.results import Curve, Evaluation, Score
from lifestream.life.model import Model
from lifestream.life.remarks import CONFOUNDED
from lifestream.life.selection import widest_gap
from lifestream.life.survey import survey
from lifestream.life.validation import Validation

_FEWER_KS = 8
"""For a user's estimator, which is fitted anew for each."""


class Scorer(Protocol):
    """A predictor that needs the rows themselves, in place of the linear one."""

    name: str

    def metrics(self, usual: tuple[str, ...]) -> tuple[str, ...]:
        """What it scores, given the metrics that suit the target."""

    def __call__(
        self, split: Split, weights: Array, centred: bool, metrics: tuple[str, ...]
    ) -> dict[str, Array]:
        """Each held-out state's scores from `X @ weights`. No weights mean a constant guess."""


def evaluate_states(
    states: States,
    settings: Settings,
    folds: int | None = None,
    on_fold: Callable[[int], object] = int,
    *,
    scoring: str | None = None,
    order: Sequence[str] | None = None,
    scorer: Scorer | None = None,
    columns: Sequence[str] = (),
) -> Evaluation:
    """Score LIFE and its rivals on states that they did not learn from.

    With the states' `order` in time, each fold learns only from earlier ones. It costs one fit per
    fold and one more. Memory holds a few features² matrices, a few thousand rows and each state's
    scores. `on_fold(1)` is called as each fold ends.
    """
    model = fit_model(states, settings, columns)
    states = model.feature_map.over(states)
    settings, names, rank = model.settings, list(states.rows), model.pool.rank
    splits = split_states(states, folds, order)
    decides = settings.conditional and model.has_basis
    settled = model.decision and settings.robustness is None
    advised = decide(model, states) if decides and not settled else model
    automatic = model.independent or min(widest_gap(model.eigenvalues), rank)
    ks = grid(rank, {model.k, advised.k, automatic}, _FEWER_KS if scorer else MOST_KS)
    excerpts = states.total(partial(excerpt, state_priors(settings, states.rows)), samples=True)
    labelled = [name for name in names if excerpts[name].labelled]
    validation = Validation(states.only(labelled), settings, scoring) if len(labelled) > 1 else None
    task = validation.task if validation else None
    metrics = task.metrics if task else ()
    metrics = scorer.metrics(metrics) if scorer else metrics

    suspect = model.suspect or model.avoided
    scores: dict[str, Scores] = {}
    variances: dict[str, list[Array]] = {}
    for split in splits:
        rest, penalty = states.only(split.learning), None
        refitted = model if len(names) == 2 else refit(model, states, split)
        if validation and not scorer:
            # Looking forward, not even the penalty may owe anything to later states.
            known = [name for name in labelled if name in rest.rows]
            inner = order and len(known) > 1 and Validation(rest.only(known), settings)
            penalty = (inner or validation).penalty(known)
        reference = [excerpts[name] for name in split.learning]
        fold = learn_fold(refitted, rest, reference, ks, task, metrics, penalty, suspect)
        scores |= score_held(states, split, fold)
        if scorer:
            _rescore(scores, scorer, split, fold, refitted)
        for method, features in fold.methods.items():
            variances.setdefault(method, []).append(features.variance)
        erased = fold.methods.get("erased")
        everything, remaining = fold.methods["centred"].ks[0], erased.ks[0] if erased else 0
        on_fold(1)

    def table(method: str, which: int) -> Array:
        """The task scores (0) or the guesses (1) by state, and NaN if it was never held out."""
        blank = np.nan * next(iter(scores.values()))[method][which]
        return np.array([scores[s][method][which] if s in scores else blank for s in names])

    def curve(method: str, kept: Sequence[int], part: slice = slice(None)) -> Curve:
        variance = np.mean(variances.get(method, variances["life"]), axis=0)[part]
        return Curve(tuple(kept), table(method, 0)[:, 0, part], table(method, 1)[:, part], variance)

    everything = max(everything, rank)
    life, raw = curve("life", ks), curve("pca", [everything], slice(-1, None))
    scored = bool(np.isfinite(raw.scores).any())
    confounding = model.confounding
    if scored and not settings.conditional:
        some = states.only(labelled)
        confounding = survey(some, state_priors(settings, some.rows), True).confounding
    draft = Evaluation(
        verdict="undecided",
        recommended_k=None,
        metric=metrics[0] if scored else None,
        settings=settings,
        fitted_k=model.k,
        states=tuple(names),
        rows=sum(states.rows.values()),
        folds=len(splits),
        confounding=confounding if scored else None,
        simulated=tuple(name for name in names if excerpts[name].simulated),
        life=life,
        pca=curve("pca", ks, slice(-1)),
        raw=raw,
        centred=curve("centred", [everything]),
        erased=curve("erased", [remaining])
        if len(variances.get("erased", ())) == len(splits)
        else None,
        turned=curve(TURNED, ks) if all(TURNED in own for own in scores.values()) else None,
        robustness=tuple(model.robustness[np.array(ks) - 1].tolist()),
        forward=order is not None,
        predictor=scorer.name if scorer else None,
    )

    # A shortcut is dropped whatever the scores. Otherwise a fit's own test is applied to them.
    shortcut = advised.decision is not None and advised.decision.reason == "shortcut"
    if shortcut or (decides and not (folds or order or scoring or scorer)):
        k = advised.k if advised.k < rank else None
    else:
        # The test's margins are shares. Any other metric is scaled by its gain over guessing.
        gain = Interval.of(raw.scores[:, 0] - table(TRIVIAL, 0)[:, 0, 0]).mean
        unit = 1.0 if draft.metric in METRICS else abs(gain) or 1.0
        k = best_k(model, ks, raw.scores[:, 0] / unit, len(splits), life.scores / unit)
    shown = ks.index(k or model.k)
    figures = (
        table(TRIVIAL, 0)[..., 0].T,
        table("pca", 0)[..., -1].T,
        table("life", 0)[..., shown].T,
    )
    summary = tuple(map(Score.of, metrics, *figures)) if scored else ()
    draft = replace(draft, scores=summary, notes=_notes(draft, labelled))
    return recommend(draft, automatic, k, shortcut)


def _rescore(
    scores: dict[str, Scores], scorer: Scorer, split: Split, fold: Fold, model: Model
) -> None:
    """Put the scorer's scores in place of the linear predictor's."""
    columns = np.diag(reciprocal(fold.scale))[:, fold.scale > 0]

    def weights(method: str, k: int) -> Array:
        basis = fold.methods[method].basis
        if method == "life":
            return replace(model, k=k).components.T
        whole = k == fold.methods["centred"].ks[0]
        return columns if whole else nearest_to_columns(basis[:, :k], fold.scale)

    for name, values in scorer(split, columns[:, :0], False, fold.metrics).items():
        scores[name][TRIVIAL][0][:, 0] = values
    for method, features in fold.methods.items():
        for k in set(features.ks):
            by_state = scorer(split, weights(method, k), features.centred, fold.metrics)
            for name, values in by_state.items():
                scores[name][method][0][:, np.equal(features.ks, k)] = values[:, None]


def _notes(evaluation: Evaluation, labelled: Sequence[str]) -> tuple[str, ...]:
    notes = []
    if (share := evaluation.confounding or 0) > CONFOUNDED:
        notes.append(
            f"The target is confounded with the state, which explains {share:.0%} of its "
            "variation. Removing the state may remove signal, and a held-out state may have "
            "targets that the others never show, so read the task scores with care."
        )
    if evaluation.simulated:
        metric = METRICS.get(evaluation.metric or "")
        what = "guess of the state" + (
            f" and the {metric}" if evaluation.metric not in (None, "r2") else ""
        )
        notes.append(
            f"Measuring the {what} needs rows, but {listed(evaluation.simulated)} came as "
            "summaries. For those the figures are estimates from Gaussian rows with the same "
            "moments, and the guess errs high where a state has few rows."
        )
    if labelled and not evaluation.metric:
        notes.append("There is no task score: it needs a varying target in at least two states.")
    elif labelled and (bare := sorted(set(evaluation.states) - set(labelled))):
        notes.append(f"No task score for {listed(bare)}, where rows lack the target.")
    if evaluation.metric and not evaluation.settings.conditional:
        notes.append(
            "These features ignore the target, so a change in its balance counts as dependence. "
            "For features that feed a predictor, try a conditional fit."
        )
    return tuple(notes)
