"""When an unattended store has work to do, and when it gets a new model."""

from __future__ import annotations

from typing import Any

from xxhash import xxh3_64_hexdigest

from lifestream.pipeline.checks.incidents import series_of
from lifestream.pipeline.checks.step import StoreCheck
from lifestream.pipeline.records import row_status
from lifestream.pipeline.records.alarms import COLUMNS, INCIDENTS
from lifestream.pipeline.records.schema import roles_of
from lifestream.pipeline.records.tables import CHECKS, HMM_MODELS, MODELS
from lifestream.service import logs
from lifestream.service.config import Config
from lifestream.service.tables import CLEANED, DONE, PROVISIONAL, Cleaning, Done, Seen
from lifestream_storage.format.catalogue import Catalogue, now
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shards import SHARDS

_ENOUGH = 8
"""Learning states, from which checks are sharp."""


def situation(catalogue: Catalogue, config: Config) -> str:
    """A digest of all that a check or a refit depends on."""
    shards = [(n, s.arrival, s.rows, *s.relabelled.values()) for n, s in catalogue[SHARDS].items()]
    models = row_status.current_model(catalogue), [*catalogue[HMM_MODELS].values()]
    choices = config.model_dump(include={"fit", "refit", "hidden"})
    dismissed = sorted(row_status.dismissed(catalogue).items())
    columns = [*catalogue[COLUMNS].items()]
    return xxh3_64_hexdigest(ascii((shards, models, choices, dismissed, columns)).encode())


def is_due(catalogue: Catalogue, config: Config) -> bool:
    """Whether anything has changed since the last full pass. If not, a pass computes nothing."""
    return bool(catalogue[SHARDS]) and catalogue[DONE] != Done(situation(catalogue, config))


def mark_done(repository: Repository, digest: str) -> None:
    repository.commit(DONE.put(Done(digest)))


def claim_cleaning(repository: Repository) -> bool:
    """Whether this pass should run `clean`, as one a day does, for what killed passes left."""
    today = Cleaning(now()[:10])
    if repository.read()[CLEANED] == today:
        return False
    repository.commit(CLEANED.put(today))
    return True


def first_fit(catalogue: Catalogue, config: Config) -> dict[str, Any] | None:
    """The arguments of the store's first fit, or of one in place of a provisional model, if due."""
    states = row_status.without(row_status.everything(catalogue), row_status.held(catalogue))
    if model := row_status.current_model(catalogue):
        grown = states.keys() - row_status.offered(catalogue, catalogue[MODELS][model], None).keys()
        return config.fit.keywords() if grown and _is_provisional(catalogue, config) else None
    # A stream is sure to bring more periods, and a model of two would take most of them for drift.
    periods = all(series_of(s, roles_of(catalogue).state_columns) != s for s in states)
    if len(states) >= (needed := config.refit.min_states or (_ENOUGH if periods else 2)):
        return config.fit.keywords()
    if states:
        message = f"The first fit waits for {needed:,} states. There are {len(states):,}."
        logs.info("waiting", message, states=len(states), needed=needed)
    return None


def mark_provisional(repository: Repository, config: Config, model: int) -> None:
    """Note that this model came from `first_fit`, and so may have to give way to another."""
    if config.refit.min_states is None:
        repository.commit(PROVISIONAL.put(Seen(model)))


def _is_provisional(catalogue: Catalogue, config: Config) -> bool:
    """Whether the current model came from `first_fit` on too few states to judge others by.

    Refits learn only rows that were found harmless, so such a model would never be replaced.
    """
    model = row_status.current_model(catalogue)
    if not model or config.refit.min_states or catalogue[PROVISIONAL] != Seen(model):
        return False
    verdicts = {v for one in catalogue[CHECKS].values() if one.model == model for v in one.verdicts}
    blunt = "undecided" in verdicts and verdicts.isdisjoint({"ok", "absorbed"})
    return blunt or catalogue[MODELS][model].n_states < min(_ENOUGH, config.fit.window or _ENOUGH)


def lasting(catalogue: Catalogue, config: Config) -> list[int]:
    """The incidents that the policy accepts. It accepts no broken column, nor after a rollback."""
    after, current = config.refit.accept_after, row_status.current_model(catalogue)
    paused = current != max(catalogue[MODELS], default=None)
    return [
        one.number
        for one in catalogue[INCIDENTS].values()
        if after and one.alarms >= after and not (one.ending or one.calm or one.broken)
        if one.hidden or not paused
    ]


def wants_refit(catalogue: Catalogue, config: Config, check: StoreCheck | None) -> bool:
    """Whether the policy asks for a refit after this check."""
    policy = config.refit.policy
    if check is None or policy == "never" or (policy == "advised" and not check.refit_advised):
        return False
    if check.model != row_status.current_model(catalogue):  # an incident was just accepted
        return False
    if (newest := max(catalogue[MODELS])) != check.model:
        message = (
            f"No refit, as model {check.model} was kept in place of the newer model {newest}. "
            "Refits resume after `lifestream fit`, or once the newest model is promoted."
        )
        logs.warning("refit_paused", message, model=check.model, newest=newest)
    return newest == check.model
