"""Putting a finding into the outbox, in the same commit as the mark that says it was raised."""

from __future__ import annotations

import html
import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lifestream.service.config import Config
from lifestream.service.tables import OUTBOX, RAISED, Raised, Seen, Undelivered
from lifestream_storage.format.catalogue import Catalogue, Change, Json, Slot, Table, now

MOST_DETAILED = 50
"""States or files in one finding. Prefect limits the size of an event."""
_LONGEST_TEXT = 3000


def raised(
    catalogue: Catalogue,
    config: Config,
    kind: str,
    summary: str,
    details: Json,
    lines: Sequence[str] = (),
) -> Change:
    """The change that raises a finding. `lines` follow the summary in its `text`, for a chat."""
    text = "\n".join([f"{config.store}: {summary}", *lines])[:_LONGEST_TEXT]
    head = {"id": str(uuid.uuid4()), "kind": kind, "time": now(), "store": config.store}
    # Slack reads <…> as a link or a mention, so a state's name could otherwise page everyone.
    head |= {"summary": summary, "text": html.escape(text, quote=False)}
    record = Undelivered(head | details, ["event", "webhook"] if config.webhook else ["event"])
    counts = catalogue[RAISED] or Raised()
    counts = replace(counts, **{kind: getattr(counts, kind) + 1})
    return catalogue.appended(OUTBOX, record) | RAISED.put(counts)


def unseen(
    catalogue: Catalogue, table: Table[int, Any], mark: Slot[Seen]
) -> tuple[list[int], Change]:
    """The records of a numbered table since the last look, and the change that marks them seen."""
    seen = (catalogue[mark] or Seen()).seen
    numbers = sorted(number for number in catalogue[table] if number > seen)
    return numbers, mark.put(Seen(numbers[-1])) if numbers else {}
