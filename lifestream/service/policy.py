"""When an unattended store has work to do, and when it gets a new model."""

from __future__ import annotations

from typing import Any

from xxhash import xxh3_64_hexdigest

from lifestream.pipeline.checks.step import StoreCheck
from lifestream.pipeline.records import row_status
from lifestream.pipeline.records.tables import HMM_MODELS, MODELS
from lifestream.service import logs
from lifestream.service.config import Config
from lifestream.service.tables import CLEANED, DONE, Cleaning, Done
from lifestream_storage.format.catalogue import Catalogue, now
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shards import SHARDS


def situation(catalogue: Catalogue, config: Config) -> str:
    """A digest of all that a check or a refit depends on."""
    shards = [(n, s.arrival, s.rows) for n, s in catalogue[SHARDS].items()]
    models = row_status.current_model(catalogue), [*catalogue[HMM_MODELS].values()]
    choices = config.model_dump(include={"fit", "refit", "hidden"})
    dismissed = sorted(row_status.dismissed(catalogue).items())
    return xxh3_64_hexdigest(ascii((shards, models, choices, dismissed)).encode())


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
    """The arguments of the store's first fit, if it is due."""
    if row_status.current_model(catalogue):
        return None
    states, needed = len(row_status.everything(catalogue)), config.refit.min_states
    if states >= needed:
        return config.fit.keywords()
    if states:
        message = f"The first fit waits for {needed:,} states. There are {states:,}."
        logs.info("waiting", message, states=states, needed=needed)
    return None


def wants_refit(catalogue: Catalogue, config: Config, check: StoreCheck | None) -> bool:
    """Whether the policy asks for a refit after this check."""
    policy = config.refit.policy
    if check is None or policy == "never" or (policy == "advised" and not check.refit_advised):
        return False
    if (newest := max(catalogue[MODELS])) != check.model:
        message = (
            f"No refit, as model {check.model} was kept in place of the newer model {newest}. "
            "Refits resume after `lifestream fit`, or once the newest model is promoted."
        )
        logs.warning("refit_paused", message, model=check.model, newest=newest)
    return newest == check.model
