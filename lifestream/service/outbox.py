"""Delivering findings. Each stays in the store until every receiver has taken it."""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import httpx

from lifestream.service import logs
from lifestream.service.config import Config, Webhook
from lifestream.service.tables import OUTBOX, Undelivered
from lifestream_storage.format.catalogue import Catalogue, Change, Json
from lifestream_storage.format.repository import Repository

Send = Callable[[Json], None]

_CLAIM_SECONDS = 120
"""How long a killed pass keeps others from a finding, besides the webhook's timeouts."""


class DeliveryError(Exception):
    """The message holds no part of the receiver's address."""

    def __init__(self, reason: str, *, answered: bool) -> None:
        super().__init__(reason)
        self.answered = answered


def deliver(repository: Repository, config: Config, emit: Send) -> tuple[list[Json], list[str]]:
    """Try each finding once, oldest first.

    Returns
    -------
    list of dict, list of str
        The findings that were tried for the first time, and a sentence on each kind of failure.
    """
    senders: dict[str, Send] = {"event": emit}
    lease = float(_CLAIM_SECONDS)
    if config.webhook:
        senders["webhook"] = partial(post, config.webhook)
        lease += 3 * config.webhook.timeout
    new, failures = [], dict[str, None]()
    down: set[str] = set()
    for key in sorted(repository.read(may_be_new=True)[OUTBOX]):
        if not (record := _claim(repository, key, lease)):
            continue
        finding, owed = record.finding, [name for name in record.owed if name in senders]
        if not record.tried:
            new.append(finding)
            logs.warning("finding", finding["summary"], finding=finding)
        try:
            for name in [name for name in owed if name not in down]:
                try:
                    senders[name](finding)
                    owed.remove(name)
                except DeliveryError as error:
                    failures[f"The {name} failed ({error}). The next pass tries again."] = None
                    if not error.answered:  # else one finding that it dislikes would block all
                        down.add(name)
        finally:
            left = replace(record, owed=owed, tried=True, claimed_until=0) if owed else None
            repository.commit(partial(_settled, key, left))
    return new, list(failures)


def post(webhook: Webhook, finding: Mapping[str, object]) -> None:
    headers = {"Content-Type": "application/json", "Idempotency-Key": str(finding["id"])}
    requests = logging.getLogger("httpx")  # it logs every URL
    before, requests.disabled = requests.disabled, True
    try:
        with httpx.stream(
            "POST",
            webhook.address(),
            content=json.dumps(finding),
            headers=headers,
            timeout=webhook.timeout,
        ) as response:
            status = response.status_code
    except httpx.HTTPError as error:
        raise DeliveryError(type(error).__name__, answered=False) from None
    finally:
        requests.disabled = before
    if not httpx.codes.is_success(status):
        raise DeliveryError(f"status {status}", answered=True)


def _claim(repository: Repository, key: int, seconds: float) -> Undelivered | None:
    """The record, unless an overlapping pass is delivering it or has done so."""
    mine: Undelivered | None = None

    def decide(catalogue: Catalogue) -> Change:
        nonlocal mine
        record = catalogue[OUTBOX].get(key)
        mine = record if record and record.claimed_until < time.time() else None
        return OUTBOX.put(key, replace(mine, claimed_until=time.time() + seconds)) if mine else {}

    repository.commit(decide)
    return mine


def _settled(key: int, left: Undelivered | None, catalogue: Catalogue) -> Change:
    return OUTBOX.put(key, left) if key in catalogue[OUTBOX] else {}
