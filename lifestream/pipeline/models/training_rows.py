"""Which rows a fit learns from, and the weight of each state."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from lifestream.core.errors import DataError
from lifestream.core.settings import Settings, state_priors
from lifestream.core.wording import counted, listed
from lifestream.pipeline.options import FitRequest
from lifestream.pipeline.records import row_status
from lifestream.pipeline.records.row_status import Selection
from lifestream_storage.errors import InputError
from lifestream_storage.format.catalogue import Catalogue
from lifestream_storage.format.shards import SHARDS
from lifestream_storage.messages import Message, Option, joined

_LEAST_WEIGHT = 1e-12
_FEWEST_LABELS = 50


@dataclass(frozen=True)
class TrainingRows:
    rows: Selection
    """By state, from the least to the most recent."""
    left_out: Selection
    settings: Settings
    """With `conditional` settled, and any decay worked into the priors."""
    omissions: list[str]
    """Notes on the rows that are left out."""
    cautions: list[str]
    """Notes on the rows that are learned."""


def choose_rows(
    catalogue: Catalogue, options: FitRequest, among: Selection | None = None
) -> TrainingRows:
    """The rows to learn from, all `among` these if given. Refuses a fit that cannot succeed."""
    rows, settings, notes = row_status.everything(catalogue), Settings.of(options), list[str]()
    if untagged := sum(not shard.states for shard in catalogue[SHARDS].values()):
        advice = (
            f"There are no states in {counted(untagged, 'shard')}. `lifestream hmm fit STORE` "
            "and then `lifestream hmm tag STORE` can assign them."
        )
        if not rows:
            raise DataError(f"LIFE compares states, but {advice}")
        notes.append(f"Left out: {advice}")
    for option, names in (("states", options.states or ()), ("accept", options.accept)):
        if unknown := [name for name in names if name not in rows]:
            raise InputError(
                Message(
                    Option(option),
                    f": there is no state {listed(unknown)}, only {listed(sorted(rows))}.",
                )
            )
    if options.states is not None:
        rows = {state: rows[state] for state in options.states}

    held = {
        s: n for s, n in row_status.held(catalogue).items() if s in rows and s not in options.accept
    }
    if held:
        notes.append(
            f"Left out, as they drifted: rows of {listed(held)}. If they are harmless, run "
            "`lifestream dismiss`; if they are faulty, `lifestream forget`."
        )
    kept = row_status.without(rows, held)
    if among is not None:
        kept = row_status.without(kept, row_status.without(kept, among))
    if (options.checked_only or options.accept) and (model := row_status.current_model(catalogue)):
        # A model that learns one state's change can no longer judge the others' waiting rows.
        unproven = row_status.unproven(catalogue, model)
        unproven = {s: n for s, n in unproven.items() if s in kept and s not in options.accept}
        kept = row_status.without(kept, unproven)
        if names := [state for state in unproven if state not in held]:
            notes.append(f"Left out, as no check found them harmless: rows of {listed(names)}.")
    if settings.conditional == "auto":
        settings = replace(settings, conditional=_has_enough_labels(catalogue, kept, notes))
    if settings.conditional:
        kept = _labelled(catalogue, kept, notes)
    left_out = row_status.without(rows, kept)

    # States that arrive together are ordered by name, which puts dates in order.
    recent = sorted(kept, key=lambda state: (kept[state][-1], state))[-(options.window or 0) :]
    kept = {state: kept[state] for state in recent}
    if len(kept) < 2:
        found = f"there is only one state, {listed(kept)}" if kept else "there are none"
        raise DataError(
            joined(" ", [f"LIFE compares states and needs at least two, but {found}.", *notes])
        )

    labelled = bool(settings.conditional)
    counts = {s: row_status.count_rows(catalogue, s, kept[s], only_labelled=labelled) for s in kept}
    priors = state_priors(settings, counts)
    if options.half_life is not None:
        settings = replace(settings, priors=_decayed(priors, options.half_life))
    return TrainingRows(kept, left_out, settings, notes, _unchecked(catalogue, kept))


def _has_enough_labels(catalogue: Catalogue, rows: Selection, notes: list[str]) -> bool:
    """Whether two states have labels, and they are not just the first few to trickle in."""
    some = row_status.with_labels(catalogue, rows)
    labels = sum(row_status.count_rows(catalogue, s, some[s], only_labelled=True) for s in some)
    if 0 < labels < min(_FEWEST_LABELS, row_status.count_all(catalogue, some)):
        notes.append(f"Only {labels} rows have labels so far, so the fit does without the target.")
        return False
    return len(some) > 1


def _labelled(catalogue: Catalogue, rows: Selection, notes: list[str]) -> Selection:
    shards, kept = catalogue[SHARDS], row_status.with_labels(catalogue, rows)
    if rows and not kept:
        raise DataError(
            Message(
                "A conditional fit needs a target, and these rows have none. Ingest into "
                "a new store with ",
                Option("target"),
                ", or leave ",
                Option("conditional", True),
                " out.",
            )
        )
    if lacking := [s for s in rows if not all(shards[n].is_labelled(s) for n in rows[s])]:
        notes.append(f"Left out, as they have no target: rows of {listed(lacking)}.")
    return kept


def _unchecked(catalogue: Catalogue, rows: Selection) -> list[str]:
    model = row_status.current_model(catalogue)
    new = row_status.unchecked(catalogue, model) if model else {}
    doubted = row_status.without(row_status.unproven(catalogue, model), new) if model else {}
    return [
        f"Learned {how} model {model}: rows of {listed(names)}."
        for how, own in [
            ("without having been checked against", new),
            ("though they were not found harmless by", doubted),
        ]
        if (names := [s for s in own if not set(own[s]).isdisjoint(rows.get(s, ()))])
    ]


def _decayed(priors: Mapping[str, float], half_life: float) -> dict[str, float]:
    ages = range(len(priors) - 1, -1, -1)
    return {
        state: max(prior * 0.5 ** (age / half_life), _LEAST_WEIGHT)
        for (state, prior), age in zip(priors.items(), ages, strict=True)
    }
