"""Which rows a fit learns from, and the weight of each state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from lifestream.core.errors import DataError
from lifestream.core.settings import Settings, state_priors
from lifestream.core.wording import counted, listed
from lifestream.pipeline.records import row_status
from lifestream.pipeline.records.row_status import Selection
from lifestream_storage.errors import InputError
from lifestream_storage.format.catalogue import Catalogue

_LEAST_WEIGHT = 1e-12


@dataclass(frozen=True)
class Choice:
    """What the user said about the rows. See `fit`."""

    states: Sequence[str] | None = None
    window: int | None = None
    half_life: float | None = None
    accept: Sequence[str] = ()
    checked_only: bool = False

    def __post_init__(self) -> None:
        for field in ("states", "accept"):
            if (names := getattr(self, field)) is not None:
                names = [names] if isinstance(names, str) else list(map(str, names))
                object.__setattr__(self, field, names)
        if self.states is not None and self.window is not None:
            raise InputError("Name the states with --states, or take a --window, but not both.")
        if self.window is not None and self.window < 2:
            raise InputError(f"--window must be at least 2 states, not {self.window}.")
        if self.half_life is not None and not self.half_life > 0:
            raise InputError(f"--half-life must be above 0 states, not {self.half_life}.")


@dataclass(frozen=True)
class TrainingRows:
    rows: Selection
    """By state, from the least to the most recent."""
    left_out: Selection
    settings: Settings
    """With any decay worked into the priors."""
    notes: list[str]


def choose_rows(catalogue: Catalogue, settings: Settings, choice: Choice) -> TrainingRows:
    """Refuses, before anything is computed, a fit that cannot succeed."""
    rows, notes = row_status.everything(catalogue), []
    if untagged := sum(not shard["states"] for shard in catalogue["shards"].values()):
        advice = (
            f"There are no states in {counted(untagged, 'shard')}. `lifestream hmm fit STORE "
            "--column C` and then `lifestream hmm tag STORE` can assign them."
        )
        if not rows:
            raise DataError(f"LIFE compares states, but {advice}")
        notes.append(f"Left out: {advice}")
    for option, names in (("--states", choice.states or ()), ("--accept", choice.accept)):
        if unknown := [name for name in names if name not in rows]:
            raise InputError(
                f"{option}: there is no state {listed(unknown)}, only {listed(sorted(rows))}."
            )
    if choice.states is not None:
        rows = {state: rows[state] for state in choice.states}

    held = {
        s: n for s, n in row_status.held(catalogue).items() if s in rows and s not in choice.accept
    }
    if held:
        notes.append(
            f"Left out, as they drifted: rows of {listed(held)}. If the change is to be learned, "
            "fit again with --accept STATE; if it is a fault, `forget` it."
        )
    kept = row_status.without(rows, held)
    if choice.checked_only and (model := row_status.current_model(catalogue)):
        kept = row_status.without(kept, row_status.unchecked(catalogue, model))
    if settings.conditional:
        kept = _labelled(catalogue, kept, notes)
    left_out = row_status.without(rows, kept)

    # States that arrive together are ordered by name, which puts dates in order.
    recent = sorted(kept, key=lambda state: (kept[state][-1], state))[-(choice.window or 0) :]
    kept = {state: kept[state] for state in recent}
    if len(kept) < 2:
        found = f"there is only one state, {listed(kept)}" if kept else "there are none"
        raise DataError(
            " ".join([f"LIFE compares states and needs at least two, but {found}.", *notes])
        )
    notes += _unchecked(catalogue, kept)

    counts = {state: row_status.count_rows(catalogue, state, kept[state]) for state in kept}
    priors = state_priors(settings, counts)
    if choice.half_life is not None:
        settings = replace(settings, priors=_decayed(priors, choice.half_life))
    return TrainingRows(kept, left_out, settings, notes)


def _labelled(catalogue: Catalogue, rows: Selection, notes: list[str]) -> Selection:
    shards = catalogue["shards"]
    bare = {
        s: [n for n in numbers if not shards[str(n)]["labelled"]] for s, numbers in rows.items()
    }
    kept = row_status.without(rows, bare)
    if rows and not kept:
        raise DataError(
            "A conditional fit needs a target, and these rows have none. Ingest into a new store "
            "with --target COLUMN, or leave --conditional out."
        )
    if lacking := [state for state, numbers in bare.items() if numbers]:
        notes.append(f"Left out, as they have no target: rows of {listed(lacking)}.")
    return kept


def _unchecked(catalogue: Catalogue, rows: Selection) -> list[str]:
    model = row_status.current_model(catalogue)
    new = row_status.unchecked(catalogue, model) if model else {}
    if names := [s for s in new if not set(new[s]).isdisjoint(rows.get(s, ()))]:
        return [
            f"Learned without having been checked against model {model}: rows of {listed(names)}."
        ]
    return []


def _decayed(priors: Mapping[str, float], half_life: float) -> dict[str, float]:
    ages = range(len(priors) - 1, -1, -1)
    return {
        state: max(prior * 0.5 ** (age / half_life), _LEAST_WEIGHT)
        for (state, prior), age in zip(priors.items(), ages, strict=True)
    }
