"""From held-out scores to advice.

The best of thirty noisy scores is nearly always above the raw features', so being best is no
ground. A k is recommended only if its gain survives a test across states that allows for the
search, or if it does hide the state and costs nothing.
"""

from __future__ import annotations

from dataclasses import replace
from math import ceil

import numpy as np

from lifestream.core.arrays import Array
from lifestream.evaluation.results import METHODS, METRICS, Curve, Evaluation, format_score

LEVEL = 0.05
NEGLIGIBLE = 0.005
"""A difference in score that is worth no advice."""
GUESSABLE = 0.6
"""Below this guess from the raw features, there is too little to hide to tell if it is hidden."""
HIDDEN_SHARE = 0.25
"""Hidden features leave at most this share of the raw features' advantage over chance."""


def recommend(found: Evaluation, automatic: int) -> Evaluation:
    """`found` with its verdict. `automatic` is the k that the spectrum suggests; it wins ties."""
    if len(found.states) == 2:
        return replace(found, conclusion=_two_states(found))
    raw_guess, guess = found.raw.guess[0], found.life.guess
    hidden = guess <= 0.5 + HIDDEN_SHARE * (raw_guess - 0.5)
    hidden &= _is_guessable(found.raw.guesses[:, 0])
    # Any one or two features hide the state fairly well, by holding little of anything.
    hidden &= np.array(found.life.k) >= automatic / 2
    hidden[-1] = False
    if found.metric is None:
        return _without_target(found, hidden, automatic)

    scored = np.isfinite(found.life.scores).all(axis=1)
    life, raw = found.life.scores[scored], found.raw.scores[scored]
    # What a rank cut gains by itself is no credit to LIFE.
    whole = max(raw, life[:, -1:], key=np.mean)
    gains, merit = life - whole, _merit(life) - _merit(whole)
    clear = _is_clear(gains, found) & (merit > 0)
    clear[-1] = False
    eligible = clear | (hidden & (merit > -NEGLIGIBLE))
    if not eligible.any():
        text = _keep(found, gains, _choose(found, hidden, automatic) if hidden.any() else None)
        return replace(found, verdict="keep_everything", conclusion=text)

    best = int(np.argmax(np.where(eligible, merit, -np.inf)))
    tied = eligible & (
        merit >= merit[best] - np.maximum(_error(life - life[:, [best]]), NEGLIGIBLE)
    )
    i = _choose(found, tied & hidden if np.any(tied & hidden) else tied, automatic)
    return replace(
        found,
        verdict="helps" if clear[i] else "stable",
        recommended_k=found.life.k[i],
        conclusion=_use(found, i, bool(clear[i]), gains[:, i]),
    )


def _merit(scores: Array) -> Array:
    """Half the mean, half the worst tenth: among many small states the very worst is luck."""
    worst = np.sort(scores, axis=0)[: ceil(len(scores) / 10)]
    return (scores.mean(axis=0) + worst.mean(axis=0)) / 2


def _error(values: Array) -> Array:
    """The standard error of the mean over states."""
    return values.std(axis=0, ddof=1) / np.sqrt(len(values)) if len(values) > 1 else values[0] * 0


def _is_clear(gains: Array, found: Evaluation) -> np.ndarray:
    """For each column, whether its mean over states is above 0 beyond chance.

    A t-test with Bonferroni's correction. The folds share most of their learning states, and so
    their luck, for which the variance is widened as by Nadeau and Bengio (2003).
    """
    from scipy.special import stdtrit

    states, tries = gains.shape
    # A few small states can agree by luck, but no gain is surer than the rows behind it allow.
    least = np.sqrt(np.abs(gains.mean(axis=0)) / found.rows)
    error = np.maximum(_error(gains), least) * np.sqrt(1 + found.folds / (found.folds - 1))
    return gains.mean(axis=0) > np.maximum(
        stdtrit(states - 1, 1 - LEVEL / tries) * error, NEGLIGIBLE
    )


def _is_guessable(guesses: Array) -> bool:
    known = guesses[np.isfinite(guesses)]
    return len(known) > 1 and known.mean() > max(GUESSABLE, 0.5 + 2 * float(_error(known)))


def _choose(found: Evaluation, among: np.ndarray, automatic: int) -> int:
    places = np.flatnonzero(among).tolist()
    return next((i for i in places if found.life.k[i] == automatic), places[-1])


def _without_target(found: Evaluation, hidden: np.ndarray, automatic: int) -> Evaluation:
    life, raw = found.life, found.raw.guess[0]
    if np.isnan(raw):
        text = "Nothing can be scored: there is no target, and no state has enough rows to guess."
        return replace(found, conclusion=text)
    if raw <= GUESSABLE:
        text = (
            "Keep everything. Even from all the features, a held-out state can hardly be told from "
            f"the others ({raw:.0%} right, where chance is 50%)."
        )
        return replace(found, verdict="keep_everything", conclusion=text)
    i = _choose(found, hidden, automatic) if hidden.any() else life.k.index(found.fitted_k)
    figures = (
        f"{_guessed(found, i)} Those directions hold {life.variance[i]:.0%} of the variance. "
        "Without a target, nothing shows whether what is dropped matters to you."
    )
    if not hidden.any():
        return replace(found, conclusion=f"No k reliably hides a new state. {figures}")
    text = f"Keep {life.k[i]:,} of the {life.k[-1]:,} directions to hide the state. {figures}"
    return replace(found, verdict="stable", recommended_k=life.k[i], conclusion=text)


def _two_states(found: Evaluation) -> str:
    i = found.life.k.index(found.fitted_k)
    sentences = [
        "Two states cannot show whether LIFE helps: it needs both to learn, so none is left to "
        "test it on, and these figures flatter it. Add a third state."
    ]
    if found.metric:
        sentences.append(f"With the predictor trained on the other state, {_scores(found, i)}.")
    return " ".join([*sentences, _guessed(found, i)]).strip()


def _use(found: Evaluation, i: int, clear: bool, gains: Array) -> str:
    life = found.life
    sentences = [
        f"Keep {life.k[i]:,} of the {life.k[-1]:,} directions.",
        f"On held-out states, {_scores(found, i)}.",
    ]
    if clear:
        sentences.append(f"It scores higher in {np.sum(gains > 0):,} of {len(gains):,} states.")
    elif gains.mean() > NEGLIGIBLE:
        sentences.append(
            f"With {len(gains):,} states that gain could be chance, but the features are stable."
        )
    elif gains.mean() < -NEGLIGIBLE:
        sentences.append("That trades some of the mean for the worst state.")
    else:
        sentences.append("So the dependence can be removed at no cost in the mean.")
    return " ".join([*sentences, _guessed(found, i), _rival(found, life.scores[:, i])]).strip()


def _keep(found: Evaluation, gains: Array, hiding: int | None) -> str:
    life, raw, metric = found.life, found.raw, found.metric
    cut = f" within the rank of {life.k[-1]:,}" if life.k[-1] < raw.k[0] else ""
    sentences = [
        "Keep everything.",
        f"On held-out states, no k does reliably better than all the features{cut}.",
    ]
    if cut:
        sentences.append(f"Those have a mean of {format_score(life.mean[-1], metric)}.")
    if len(life.k) > 1:
        i = int(np.argmax(life.mean[:-1]))
        luck = ", which could be chance" if gains[:, i].mean() > NEGLIGIBLE else ""
        sentences.append(f"At best, {_scores(found, i)}{luck}.")
    if hiding is not None:
        sentences.append(
            "The features that depend on the state help in the states seen so far. If you expect "
            f"them to fail in others, k = {life.k[hiding]:,} hides the state, and has a mean of "
            f"{format_score(life.mean[hiding], metric)}."
        )
    return " ".join(
        [*sentences, _rival(found, max(raw, life, key=_last_mean).scores[:, -1])]
    ).strip()


def _last_mean(curve: Curve) -> float:
    return float(curve.mean[-1])


def _scores(found: Evaluation, i: int) -> str:
    life, raw = found.life, found.raw
    mean, raw_mean, worst, raw_worst = (
        format_score(value, found.metric)
        for value in (life.mean[i], raw.mean[0], life.worst[i], raw.worst[0])
    )
    return (
        f"the mean {METRICS[found.metric or '']} is {mean} at k = {life.k[i]:,} against "
        f"{raw_mean} with the raw features (worst state: {worst} against {raw_worst})"
    )


def _guessed(found: Evaluation, i: int) -> str:
    if np.isnan(guess := found.life.guess[i]):
        return ""
    return (
        f"At k = {found.life.k[i]:,} the state is guessed {guess:.0%} of the time, against "
        f"{found.raw.guess[0]:.0%} from the raw features (chance is 50%)."
    )


def _rival(found: Evaluation, advised: Array) -> str:
    """A simpler method that beats the advice by the same test that LIFE has to pass."""
    rivals = [
        (method, curve, i)
        for method in ("pca", "erased", "centred")
        if (curve := getattr(found, method))
        for i in range(len(curve.k))
    ]
    gains = np.column_stack([curve.scores[:, i] - advised for _, curve, i in rivals])
    gains = gains[np.isfinite(gains).all(axis=1)]
    clear = _is_clear(gains, found)
    if not clear.any():
        return ""
    method, curve, i = rivals[np.argmax(np.where(clear, gains.mean(axis=0), -np.inf))]
    name = f"PCA at k = {curve.k[i]:,}" if method == "pca" else METHODS[method].lower()
    return f"A simpler method does better ({name}: {format_score(curve.mean[i], found.metric)})."
