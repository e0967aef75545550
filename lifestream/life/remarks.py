"""What a user should know about a fit, in plain words."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lifestream.core.arrays import Array
from lifestream.core.settings import keeps_independent
from lifestream.core.wording import METRICS, counted, format_score, listed, totals
from lifestream.life.model import Model
from lifestream.life.selection import count_independent
from lifestream_storage.messages import Message, Option

CONFOUNDED = 0.3
SETTLED = 0.9
"""The state settles the target if it explains more than this share of its variation."""
MANY = 16
_NAMED = 4


def summary(model: Model, columns: Sequence[str]) -> list[str]:
    """What was dropped and why, the share of variance kept, and the held-out score."""
    sentences = [_what_was_dropped(model, columns)]
    if model.keeps_columns:
        sentences.append("The features are the standardised columns, with all of their variance.")
    else:
        share = f"{model.variance_kept:.{int(0.99 < model.variance_kept < 1)}%}"
        sentences.append(f"The features keep {share} of the standardised columns' variance.")
    if score := model.score:
        features, raw, trivial = (
            format_score(value, score.metric)
            for value in (score.features, score.raw, score.trivial)
        )
        sentences.append(
            f"Held-out {METRICS[score.metric]}: {features}, against {raw} for the raw columns and "
            f"{trivial} for a constant guess."
            + " The first is optimistic, as all states helped to find what is dropped."
            * score.optimistic
        )
    if suspect := model.kept_suspect:
        where = _mostly_in(model, columns, suspect.patterns)
        text = f"The features keep an effect that changes with the state{where}."
        if not suspect.is_shortcut:
            text += " These states cannot tell whether it is a shortcut or an honest effect."
        if score and score.if_turned is not None:
            text += f" If it turned, expect {format_score(score.if_turned, score.metric)}."
        sentences.append(text)
    return sentences


def _what_was_dropped(model: Model, columns: Sequence[str]) -> str:
    rank, decision = model.pool.rank, model.decision
    text = "Nothing was dropped." if not model.cut else "Nothing else was dropped."
    if model.k < rank:
        if model.avoided and model.k == rank - model.barred:
            why = (
                f"to avoid {listed(model.settings.avoid)}"
                + " and a shortcut" * model.drops_shortcut
            )
        elif decision and decision.reason == "shortcut" and model.settings.robustness is None:
            why = "as a shortcut: its effect on the target changes with the state"
        elif decision and decision.reason == "helps":
            why = "as held-out states score better so"
        elif keeps_independent(model.settings):
            why = "as dependent on the state"
        else:
            why = "as asked"
        where = ""
        if model.has_basis and not model.avoided:
            where = _mostly_in(
                model, columns, model.pool.colouring @ model.eigenvectors[:, model.k :]
            )
        text = f"Dropped {counted(rank - model.k, 'direction')}{where}, {why}."
    elif decision:
        text = f"{text[:-1]}: no direction is a clear shortcut"
        if len(model.states) > 2:
            text += ", or reliably hurts on held-out states."
        else:
            text += ", and two states cannot show more than that."
    if not model.cut:
        return text
    why = ", as a shortcut can be located best there" if decision and decision.cut else ""
    return f"Only the {rank:,} leading principal axes are used{why}. {text}"


def behind(model: Model, columns: Sequence[str], patterns: Array) -> tuple[list[str], bool]:
    """The few columns that move most with these patterns, and whether they hold most of it."""
    moves = model.moves_with(patterns)
    shares = totals(model.columns(columns), (moves / moves.sum(axis=0)).mean(axis=1))
    needed = int(np.searchsorted(np.cumsum(list(shares.values())), 0.8)) + 1
    return list(shares)[: min(needed, _NAMED)], needed <= _NAMED


def _mostly_in(model: Model, columns: Sequence[str], patterns: Array) -> str:
    names, few = behind(model, columns, patterns)
    return f", {'mostly in' if few else 'led by'} {listed(names)}"


def remarks(model: Model, columns: Sequence[str]) -> list[str]:
    """What needs a look. Each is a warning in Python, and a note in a store."""
    notes = [*_null_directions(model, columns)]
    cells = max(len(model.pool.embedder.classes), 1)
    needed = model.pool.rank + cells
    if small := [s for s, n in zip(model.states, model.rows, strict=True) if n < needed]:
        notes.append(
            f"Too few rows for a covariance of {model.pool.rank} directions, so shrunk towards "
            f"the pool: {listed(small)}."
        )
    if model.pool.ridge.shape[1]:
        notes.append(
            f"The target predicts {counted(model.pool.ridge.shape[1], 'direction')} without noise. "
            "Such directions are kept, with a small ridge; check that the target has not leaked "
            "into the features."
        )
    if model.confounding > SETTLED:
        notes.append(
            f"The state settles the target: it explains {model.confounding:.0%} of its variation. "
            "The two are so confounded that the target's effect can hardly be told from the "
            "state's, and a difference between states may be taken for signal."
        )
    elif model.confounding > CONFOUNDED:
        notes.append(
            f"The target is confounded with the state, which explains {model.confounding:.0%} of "
            "its variation. "
            + (
                "What is removed as state dependence may be signal."
                if model.k < model.pool.rank
                else "A predictor may learn the state in place of the target."
            )
        )
    return notes + _about_k(model)


def _about_k(model: Model) -> list[str]:
    notes, rank, k = [], model.pool.rank, model.k
    by_floor = keeps_independent(model.settings)
    if model.independent < min(count_independent(model.eigenvalues, model.noise_floor), rank):
        text = (
            "The target's effect changes with the state, by too little to show in the eigenvalues. "
            "That faint shortcut is ranked as the most dependent direction"
        )
        if k < rank:
            notes.append(f"{text}; more rows would locate it better.")
        elif model.decision:
            remedy = Option("n_components", "independent")
            notes.append(Message(f"{text}, but kept. To drop it, pass ", remedy, "."))
    elif by_floor and not model.independent:
        notes.append(
            "No direction is state-independent: all lie above the noise floor. "
            f"k = {k} is where dependence grows most."
        )
    if by_floor and model.settings.conditional and rank - k > max(k, MANY):
        notes.append(
            Message(
                f"k = {k} drops {rank - k} of {rank} directions. Where states differ a little in "
                "everything, a predictor does better with more: try ",
                Option("n_components", "auto"),
                ".",
            )
        )
    return notes


def _null_directions(model: Model, columns: Sequence[str]) -> list[str]:
    null, columns = model.null, model.columns(columns)
    if not model.feature_map.by_column:
        return []
    notes = []
    if null.constant:
        notes.append(
            f"Dropped as constant: {listed(dict.fromkeys(columns[i] for i in null.constant))}."
        )
    if null.directions and not model.keeps_columns:
        notes.append(
            f"Dropped {counted(null.directions, 'null direction')}, from duplicate or collinear "
            f"columns among {listed(dict.fromkeys(columns[i] for i in null.collinear))}."
        )
    return notes
