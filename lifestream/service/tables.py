"""What `serve` remembers in the store. None of these records owns a folder."""

from __future__ import annotations

from dataclasses import dataclass, field

from lifestream_storage.format.catalogue import Json, Record, Slot, Table


@dataclass(frozen=True)
class Taken(Record):
    """The version of an inbox file that was dealt with."""

    token: str
    reason: str | None = None
    """Why it was refused, if it was."""


@dataclass(frozen=True)
class Undelivered(Record):
    finding: Json
    owed: list[str]
    """The receivers that have not yet taken it."""
    claimed_until: float = 0
    """Until this Unix time, another pass is delivering it."""
    tried: bool = False
    refusals: int = 0
    """How often the webhook has answered that it will not take it."""
    retry_at: float = 0
    """The Unix time before which the webhook is not offered it again."""


@dataclass(frozen=True)
class Pause(Record):
    """The webhook asked, by `Retry-After`, for nothing more until this Unix time."""

    until: float


@dataclass(frozen=True)
class Paged(Record):
    """The incidents that have been reported, and whose end has not."""

    incidents: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Raised(Record):
    """How many findings there have been of each kind."""

    drift: int = 0
    hidden_drift: int = 0
    hidden_anomaly: int = 0
    rejected: int = 0
    silence: int = 0
    novel: int = 0
    undecided: int = 0
    gaps: int = 0
    resolved: int = 0
    refit_promoted: int = 0
    refit_refused: int = 0


@dataclass(frozen=True)
class Seen(Record):
    """The last record of a table whose findings were raised."""

    seen: int = 0


@dataclass(frozen=True)
class Silence(Record):
    watched_from: float
    reported: float = 0
    """When the last silence that was reported began."""


@dataclass(frozen=True)
class Done(Record):
    situation: str


@dataclass(frozen=True)
class Cleaning(Record):
    day: str


INBOX = Table("inbox", str, Taken)  # by the file's location
PREDICTED = Table("predicted", str, Taken)  # likewise
OUTBOX = Table("outbox", int, Undelivered)
PAGED = Slot("service", "paged", Paged)
RAISED = Slot("service", "raised", Raised)
SEEN_CHECKS = Slot("service", "checks", Seen)
SEEN_HMM_CHECKS = Slot("service", "hmm_checks", Seen)
SEEN_SHARDS = Slot("service", "shards", Seen)
SEEN_REFITS = Slot("service", "refits", Seen)
SEEN_UNDECIDED = Slot("service", "undecided", Seen)  # a model's number
PROVISIONAL = Slot("service", "provisional", Seen)  # likewise
PAUSE = Slot("service", "pause", Pause)
SILENCE = Slot("service", "silence", Silence)
DONE = Slot("service", "done", Done)
CLEANED = Slot("service", "cleaned", Cleaning)
