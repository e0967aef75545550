"""Delivering findings. Each stays in the store until every receiver has taken or refused it."""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from email.utils import parsedate_to_datetime
from functools import partial

import httpx

from lifestream.service import logs
from lifestream.service.config import Config, Webhook
from lifestream.service.tables import OUTBOX, PAUSE, Pause, Undelivered
from lifestream_storage.format.catalogue import Catalogue, Change, Json
from lifestream_storage.format.repository import Repository

Send = Callable[[Json], None]

_CLAIM_SECONDS = 120
"""How long a killed pass keeps others from a finding, besides the webhook's timeouts."""
_LONGEST_PAUSE = 86400
_FINAL = (400, 410, 413, 422)
"""The receiver will never take this finding."""
_PASSING = (408, 425, 429)
_MOST_REFUSALS, _BACKOFF_SECONDS = 10, 300
"""Any other refusal may be a wrong address or password. It is retried for about two days."""


class DeliveryError(Exception):
    """The message holds no part of the receiver's address."""

    def __init__(self, reason: str, *, status: int | None = None, wait: float = 0) -> None:
        super().__init__(reason)
        self.status, self.wait = status, wait

    @property
    def refused(self) -> bool:
        """Whether asking again, with nothing changed, would get the same answer."""
        return self.status is not None and self.status < 500 and self.status not in _PASSING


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
    catalogue = repository.read(may_be_new=True)
    if (catalogue[PAUSE] or Pause(0)).until > time.time():
        down.add("webhook")
    for key, waiting in sorted(catalogue[OUTBOX].items()):
        resting = down | ({"webhook"} if waiting.retry_at > time.time() else set())
        if waiting.tried and resting.issuperset(waiting.owed):
            continue
        if not (record := _claim(repository, key, lease)):
            continue
        finding, owed = record.finding, [name for name in record.owed if name in senders]
        if not record.tried:
            new.append(finding)
            # The log already has each refused file's reason, with which the summary ends.
            refusal = finding["kind"] == "rejected"
            message = "Raised a finding on refused files." if refusal else finding["summary"]
            logs.warning("finding", message, finding=finding)
        try:
            for name in [name for name in owed if name not in resting]:
                try:
                    senders[name](finding)
                    owed.remove(name)
                except DeliveryError as error:
                    if name == "webhook" and error.refused:
                        record = _refused(record, error, owed, failures)
                        continue
                    when = "The next pass tries again."
                    if error.wait:
                        when = f"It asks for a pause of {error.wait:,.0f} s."
                        repository.commit(partial(_paused, time.time() + error.wait))
                    failures[f"The {name} failed ({error}). {when}"] = None
                    if error.wait or not error.status:  # else one finding could block all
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
            content=json.dumps({"text": finding["summary"], **finding}),  # 0.1.0 stored no text
            headers=headers,
            timeout=webhook.timeout,
        ) as response:
            status, asked = response.status_code, response.headers.get("Retry-After", "")
    except httpx.HTTPError as error:
        raise DeliveryError(type(error).__name__) from None
    finally:
        requests.disabled = before
    if not httpx.codes.is_success(status):
        raise DeliveryError(f"status {status}", status=status, wait=_seconds(asked))


def _seconds(retry_after: str) -> float:
    """The header is a number of seconds, or a date."""
    seconds = 0.0
    with suppress(ValueError, OverflowError):
        if retry_after.isdecimal():
            seconds = float(retry_after)
        else:
            seconds = parsedate_to_datetime(retry_after).timestamp() - time.time()
    return min(max(seconds, 0), _LONGEST_PAUSE)


def _refused(
    record: Undelivered, error: DeliveryError, owed: list[str], failures: dict[str, None]
) -> Undelivered:
    """Only a finding's first refusal fails a pass. It is then offered ever more rarely."""
    given_up = error.status in _FINAL or record.refusals + 1 >= _MOST_REFUSALS
    fate = "It is not sent again." if given_up else "Later passes offer it again."
    message = f"The webhook refused a finding ({error}). {fate}"
    if record.refusals:
        logs.warning("refused", message, id=record.finding["id"], status=error.status)
    else:
        failures[message] = None
    if given_up:
        owed.remove("webhook")
    wait = max(_BACKOFF_SECONDS * (2**record.refusals - 1), error.wait)
    return replace(record, refusals=record.refusals + 1, retry_at=time.time() + wait)


def _paused(until: float, catalogue: Catalogue) -> Change:
    return PAUSE.put(Pause(until))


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
