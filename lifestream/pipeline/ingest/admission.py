"""Whether a staged input enters the store: the rules that count every row exactly once."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from lifestream.core.wording import listed
from lifestream.pipeline.ingest.staging import Staged
from lifestream.pipeline.records import schema
from lifestream.pipeline.records.erasures import erasure
from lifestream.pipeline.records.tables import CLASSES, Classes
from lifestream_storage import limits
from lifestream_storage.errors import InputError
from lifestream_storage.format.catalogue import Catalogue, Change, combine, now
from lifestream_storage.format.identity import features_hash, same_rows
from lifestream_storage.format.shards import SHARDS, Shard, removal_of
from lifestream_storage.messages import Message, Option

Changed = Literal["refuse", "replace", "add"]
Outcome = Literal["added", "replaced", "duplicate", "empty", "refused"]


@dataclass(frozen=True)
class IngestedFile:
    """What became of one input."""

    source: str | None
    """Its path or URL. None for an array."""
    outcome: Outcome
    shard: int | None = None
    """The shard that holds its rows."""
    rows: int = 0
    """How many rows it added."""
    dropped: int = 0
    """How many more were dropped as not finite."""
    message: str = ""
    notes: tuple[str, ...] = ()
    unavailable: bool = False
    """It was refused for a fault of a disk, a network or permissions, and may well be sound."""


class Admission:
    """Admits inputs one after another, towards a single commit after `catalogue`."""

    def __init__(self, catalogue: Catalogue, changed: Changed, allow_duplicate: bool) -> None:
        self.change: Change = {}
        self._catalogue, self._arrival = catalogue, catalogue.version + 1
        self._changed, self._allow_duplicate = changed, allow_duplicate
        self._shards = dict(catalogue[SHARDS])
        self._by_features: dict[str, list[tuple[int, str]]] = {}
        for shard in self._shards.values():
            self._index(shard)

    def admit(self, staged: Staged) -> IngestedFile:
        try:
            return self._admit(staged)
        except InputError as error:
            return IngestedFile(staged.shard.source, "refused", message=str(error))

    def _admit(self, staged: Staged) -> IngestedFile:
        shard, name = staged.shard, staged.shard.source or "The input"
        roles = schema.remember(self._catalogue, staged.roles)
        earlier = [s for s in self._shards.values() if shard.source and s.source == shard.source]
        outgoing = earlier if self._changed == "replace" else []
        if len(outgoing) == 1 and _is_copy(shard, outgoing[0]):
            # Fresh copies of the same rows mend a damaged shard, and leave its models valid.
            (old,) = outgoing
            states = old.states if old.is_tagged else shard.states
            folders = old.folders | shard.folders
            mended = replace(old, states=states, folders=folders, fingerprint=shard.fingerprint)
            self._apply(SHARDS.put(old.number, mended))
            return IngestedFile(
                shard.source, "duplicate", old.number, message="unchanged; stored afresh"
            )

        twin = self._twin(shard, name, {s.number for s in outgoing})
        if earlier and self._changed == "refuse" and not (twin and twin.source == shard.source):
            raise InputError(
                Message(
                    f"{name} has changed since it was ingested as shard {earlier[-1].number}. "
                    "Pass ",
                    Option("changed", "replace"),
                    " if it corrects the earlier rows, or ",
                    Option("changed", "add"),
                    " if it holds only new ones.",
                )
            )
        classes = {} if twin else self._within_limits(staged, name)
        if outgoing:
            numbers = [s.number for s in outgoing]
            self._apply(removal_of(self._catalogue, numbers, f"{name}, since replaced").change())
            self._apply(erasure("replaced shards"))
            self._shards = {n: s for n, s in self._shards.items() if n not in numbers}
        if twin:
            if shard.source and twin.source == shard.source and twin.contents == shard.contents:
                # The file was only touched. With its new fingerprint, it need not be read again.
                twin = self._shards[twin.number] = replace(twin, fingerprint=shard.fingerprint)
                if twin != self._catalogue[SHARDS][twin.number]:
                    self._apply(SHARDS.put(twin.number, twin))
            return IngestedFile(shard.source, "duplicate", twin.number, message=_already(twin))

        number = self._catalogue.next_number(SHARDS)
        place = min((old.place or old.number for old in outgoing), default=0)
        shard = replace(shard, ingested=now(), arrival=self._arrival, place=place, number=number)
        self._apply(combine(roles, classes, self._catalogue.appended(SHARDS, shard)))
        self._shards[number] = shard
        self._index(shard)
        outcome: Outcome = "replaced" if outgoing else "added"
        notes = tuple(staged.notes)
        if back := [state for old in outgoing for state in old.forgotten if state in shard.states]:
            notes += (f"{name} brings back {listed(back)}, which had been forgotten.",)
        return IngestedFile(shard.source, outcome, number, shard.rows, shard.dropped, notes=notes)

    def _twin(self, shard: Shard, name: str, outgoing: set[int]) -> Shard | None:
        """The shard that already holds these rows with these tags."""
        alike, same, known = [], [], set()
        for content, tags in shard.contents.items():
            for number, theirs in self._by_features.get(features_hash(content), ()):
                if number in self._shards and number not in outgoing and same_rows(content, theirs):
                    alike.append(other := self._shards[number])
                    if other.contents[theirs] == tags:
                        same.append(other)
                        known.add(content)
        if same:
            if len(known) == len(shard.contents):
                return same[0]
            raise InputError(
                f"{name} summarises some files that {same[0].label} already holds, and some new "
                "ones. Summarise only the new files, or `forget` that shard first."
            )
        if alike and not self._allow_duplicate:
            own = shard.source and alike[0].source == shard.source
            remedy = (
                Option("changed", "replace") if own else f"`forget --shard {alike[0].number}` first"
            )
            raise InputError(
                Message(
                    f"{name} holds the same rows as {alike[0].label}, with other states or "
                    "targets. To correct those, use ",
                    remedy,
                    "; to count the rows twice, ",
                    Option("allow_duplicate", True),
                    ".",
                )
            )
        return None

    def _within_limits(self, staged: Staged, name: str) -> Change:
        where, width = f"With {name}, the store", len(staged.roles.features or ())
        shards = [staged.shard, *self._shards.values()]
        if sum(len(shard.states) for shard in shards) > limits.MAX_STATES:
            limits.check_states(where, len({s for shard in shards for s in shard.states}), width)
        known = (self._catalogue[CLASSES] or Classes()).names
        classes = sorted({*known, *staged.classes})
        limits.check_classes(where, len(classes), width)
        return {} if classes == known else CLASSES.put(Classes(classes))

    def _index(self, shard: Shard) -> None:
        for content in shard.contents:
            self._by_features.setdefault(features_hash(content), []).append((shard.number, content))

    def _apply(self, change: Change) -> None:
        self.change = combine(self.change, change)
        self._catalogue = self._catalogue.after(change)


def skipped(source: str, shard: Shard) -> IngestedFile:
    """For a file that is unchanged since it became `shard`, and so is not even read."""
    return IngestedFile(source, "duplicate", shard.number, message=_already(shard))


def _already(shard: Shard) -> str:
    less = ", less the states since forgotten" if shard.forgotten else ""
    less += "" if shard.has_rows else ", as moments only"
    return f"already in the store as {shard.label}{less}; counted once"


def _is_copy(new: Shard, old: Shard) -> bool:
    return new.has_rows == old.has_rows and new.contents == old.contents and not old.forgotten
