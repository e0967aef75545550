"""An evaluation's verdict, and its grounds in plain words."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

import numpy as np

from lifestream.core.arrays import Array
from lifestream.core.wording import METRICS, counted, format_score
from lifestream.heldout.bounds import standard_error
from lifestream.life.decision import NEGLIGIBLE, is_clear
from lifestream.life.evaluation.results import METHODS, Evaluation

GUESSABLE = 0.6
"""If the raw features reveal the state less often than this, there is too little to hide."""
HIDDEN_SHARE = 0.25
"""Hidden features leave at most this share of the raw features' advantage over chance."""
_TWO_STATES = (
    "LIFE needs both states to learn, so none is left to test it on, and its figures are "
    "optimistic. A third state would test it."
)


def recommend(evaluation: Evaluation, automatic: int, k: int | None, shortcut: bool) -> Evaluation:
    """`evaluation` with its verdict.

    `k` is what the scores or a `shortcut` call for, if anything. Without a target the guesses
    decide, and `automatic`, the k that the spectrum suggests, wins ties.
    """
    raw_guess, guess = evaluation.raw.guess[0], evaluation.life.guess
    hidden = guess <= 0.5 + HIDDEN_SHARE * (raw_guess - 0.5)
    hidden &= _is_guessable(evaluation.raw.guesses[:, 0])
    # Any one or two features hide the state fairly well, by holding little of anything.
    hidden &= np.array(evaluation.life.k) >= automatic / 2
    hidden[-1] = False
    if len(evaluation.states) == 2 and k is None:
        return _two_states(evaluation)
    if evaluation.metric is None:
        return _without_target(evaluation, hidden, automatic)

    scored = np.isfinite(evaluation.life.scores).all(axis=1)
    life, raw = evaluation.life.scores[scored], evaluation.raw.scores[scored]
    gains = life - max(raw, life[:, -1:], key=np.mean)
    if k is None:
        return _keep(
            evaluation, gains, _choose(evaluation, hidden, automatic) if hidden.any() else None
        )
    return _use(evaluation, k, shortcut, gains[:, evaluation.life.k.index(k)])


def _worded(
    evaluation: Evaluation,
    verdict: Literal["helps", "stable", "keep_everything", "undecided"],
    headline: str,
    *grounds: str,
    k: int | None = None,
) -> Evaluation:
    if turned := evaluation.turned:
        kept = k or evaluation.life.k[-1]
        at_k, raw = (
            format_score(turned.mean[i], evaluation.metric) for i in (turned.k.index(kept), -1)
        )
        also = f", and {at_k} at k = {kept:,}" * (kept < turned.k[-1])
        grounds += (f"If the unsteady effect turned, expect {raw} from all directions{also}.",)
    text = " ".join(filter(None, grounds))
    return replace(evaluation, verdict=verdict, recommended_k=k, headline=headline, grounds=text)


def _is_guessable(guesses: Array) -> bool:
    known = guesses[np.isfinite(guesses)]
    return len(known) > 1 and known.mean() > max(GUESSABLE, 0.5 + 2 * float(standard_error(known)))


def _choose(evaluation: Evaluation, among: np.ndarray, automatic: int) -> int:
    places = np.flatnonzero(among).tolist()
    return next((i for i in places if evaluation.life.k[i] == automatic), places[-1])


def _without_target(evaluation: Evaluation, hidden: np.ndarray, automatic: int) -> Evaluation:
    life, raw = evaluation.life, evaluation.raw.guess[0]
    if np.isnan(raw):
        text = "There is no target, and no state has enough rows to guess."
        return _worded(evaluation, "undecided", "Nothing can be scored.", text)
    if raw <= GUESSABLE:
        text = (
            "Even from all the features, a held-out state can hardly be told from the others "
            f"({raw:.0%} right, where chance is 50%)."
        )
        return _worded(evaluation, "keep_everything", "Keep everything.", text)
    i = (
        _choose(evaluation, hidden, automatic)
        if hidden.any()
        else life.k.index(evaluation.fitted_k)
    )
    figures = (
        f"{_guessed(evaluation, i)} Those directions hold {life.variance[i]:.0%} of the variance. "
        "Without a target, nothing shows whether what is dropped matters to you."
    )
    if not hidden.any():
        return _worded(evaluation, "undecided", "No k reliably hides a new state.", figures)
    headline = f"Keep {life.k[i]:,} of the {life.k[-1]:,} directions to hide the state."
    return _worded(evaluation, "stable", headline, figures, k=life.k[i])


def _two_states(evaluation: Evaluation) -> Evaluation:
    i = evaluation.life.k.index(evaluation.fitted_k)
    return _worded(
        evaluation,
        "undecided",
        "Two states cannot show whether LIFE helps.",
        _TWO_STATES,
        f"With the predictor trained on the other state, {_scores(evaluation, i)}."
        if evaluation.metric
        else "",
        _guessed(evaluation, i),
    )


def _use(evaluation: Evaluation, k: int, shortcut: bool, gains: Array) -> Evaluation:
    life, i, two = evaluation.life, evaluation.life.k.index(k), len(evaluation.states) == 2
    clear = not shortcut or (
        len(gains) > 2 and is_clear(gains[:, None], evaluation.rows, evaluation.folds)[0]
    )
    sentences = [f"On held-out states, {_scores(evaluation, i)}."]
    if shortcut:
        sentences.insert(
            0,
            f"What that drops is a shortcut: {counted(life.k[-1] - k, 'direction')} "
            + (
                "that you named."
                if evaluation.settings.avoid
                else "whose effect on the target changes with the state."
            ),
        )
    if two:
        sentences.append(_TWO_STATES)
    elif clear:
        sentences.append(f"It scores higher in {np.sum(gains > 0):,} of {len(gains):,} states.")
    elif gains.mean() > NEGLIGIBLE:
        sentences.append(f"With {counted(len(gains), 'state')} that gain could be chance.")
    if not clear and gains.mean() < -NEGLIGIBLE:
        sentences.append(
            "The shortcut helps in the states seen so far. If you trust it to go on holding, keep "
            "all directions."
        )
    return _worded(
        evaluation,
        "helps" if clear else "stable",
        f"Keep {k:,} of the {life.k[-1]:,} directions.",
        *sentences,
        _guessed(evaluation, i),
        _rival(evaluation, life.scores[:, i]),
        k=k,
    )


def _keep(evaluation: Evaluation, gains: Array, hiding: int | None) -> Evaluation:
    life, raw, metric = evaluation.life, evaluation.raw, evaluation.metric
    cut = f" within the rank of {life.k[-1]:,}" if life.k[-1] < raw.k[0] else ""
    sentences = [f"On held-out states, no k does reliably better than all the features{cut}."]
    if cut:
        sentences.append(f"Those have a mean of {format_score(life.mean[-1], metric)}.")
    if len(life.k) > 1:
        i = int(np.argmax(life.mean[:-1]))
        luck = ", which could be chance" if gains[:, i].mean() > NEGLIGIBLE else ""
        sentences.append(f"At best, {_scores(evaluation, i)}{luck}.")
    if hiding is not None:
        sentences.append(
            "If you expect the features that depend on the state to fail in other states, "
            f"k = {life.k[hiding]:,} hides the state, and has a mean of "
            f"{format_score(life.mean[hiding], metric)}."
        )
    rival = _rival(evaluation, max(raw, life, key=lambda curve: curve.mean[-1]).scores[:, -1])
    return _worded(evaluation, "keep_everything", "Keep everything.", *sentences, rival)


def _scores(evaluation: Evaluation, i: int) -> str:
    life, raw = evaluation.life, evaluation.raw
    mean, raw_mean, worst, raw_worst = (
        format_score(value, evaluation.metric)
        for value in (life.mean[i], raw.mean[0], life.worst[i], raw.worst[0])
    )
    name = METRICS.get(evaluation.metric or "", evaluation.metric)
    return (
        f"the mean {name} is {mean} at k = {life.k[i]:,} against "
        f"{raw_mean} with the raw features (worst state: {worst} against {raw_worst})"
    )


def _guessed(evaluation: Evaluation, i: int) -> str:
    if np.isnan(guess := evaluation.life.guess[i]):
        return ""
    return (
        f"At k = {evaluation.life.k[i]:,} the state is guessed {guess:.0%} of the time, against "
        f"{evaluation.raw.guess[0]:.0%} from the raw features (chance is 50%)."
    )


def _rival(evaluation: Evaluation, advised: Array) -> str:
    """A simpler method that beats the advice by the same test that LIFE has to pass."""
    rivals = [
        (method, curve, i)
        for method in ("pca", "erased", "centred")
        if (curve := getattr(evaluation, method))
        for i in range(len(curve.k))
    ]
    gains = np.column_stack([curve.scores[:, i] - advised for _, curve, i in rivals])
    gains = gains[np.isfinite(gains).all(axis=1)]
    if len(gains) < 3 or not (clear := is_clear(gains, evaluation.rows, evaluation.folds)).any():
        return ""
    method, curve, i = rivals[np.argmax(np.where(clear, gains.mean(axis=0), -np.inf))]
    name = f"PCA at k = {curve.k[i]:,}" if method == "pca" else METHODS[method].lower()
    return (
        f"A simpler method does better ({name}: {format_score(curve.mean[i], evaluation.metric)})."
    )
