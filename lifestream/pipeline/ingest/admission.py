"""Whether a staged input enters the store: the rules that count every row exactly once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from lifestream.core.wording import counted, listed
from lifestream.pipeline.ingest.duplicates import Copies, find_overlap, reordered
from lifestream.pipeline.ingest.row_index import RowIndex
from lifestream.pipeline.ingest.staging import Staged
from lifestream.pipeline.moments.cache import entered
from lifestream.pipeline.options import IngestOptions
from lifestream.pipeline.records import schema
from lifestream.pipeline.records.erasures import erasure
from lifestream.pipeline.records.tables import CLASSES, ROW_KEYS, Classes
from lifestream_storage import limits
from lifestream_storage.errors import ConflictError, InputError
from lifestream_storage.format.catalogue import Catalogue, Change, combine, now
from lifestream_storage.format.shards import DELIVERIES, SHARDS, Delivery, Shard, removal_of
from lifestream_storage.messages import Message, Option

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
    """Whether it was refused only because it could not be reached, so that a retry may work."""
    replaced: tuple[int, ...] = ()
    """The shards that were deleted in its favour."""


class Admission:
    """Decides on staged inputs in turn, and gathers in `change` the one commit that admits them."""

    def __init__(
        self, catalogue: Catalogue, options: IngestOptions, index: RowIndex, restore: bool
    ) -> None:
        self.change: Change = {}
        self._restore = restore
        self._catalogue, self._arrival = catalogue, catalogue.version + 1
        self._options, self._index, self._copies = options, index, Copies(catalogue, options)

    def admit(self, staged: Staged, seen: Delivery | None, fingerprint: str) -> IngestedFile:
        """Add, skip or refuse one input. `seen` was its path's last delivery when it was read."""
        shard = staged.shard
        whole = staged.grown or Delivery(shard.contents, shard.rows, shard.dropped)
        last = self._catalogue[DELIVERIES].get(shard.source or "")
        # What another writer has delivered meanwhile matters, unless it is this very file.
        same = not staged.grown and last is not None and last.contents == whole.contents
        known = last and (last.shards or holding(self._catalogue, last))
        if (last != seen and not same) or (staged.grown and not known):
            raise ConflictError(f"Another process ingested or forgot {shard.source} meanwhile.")
        try:
            file, whole = self._admit(staged, last or Delivery({}), whole)
        except InputError as error:
            return IngestedFile(shard.source, "refused", message=str(error))
        if shard.source and (whole := replace(whole, fingerprint=fingerprint)) != last:
            self._apply(DELIVERIES.put(shard.source, whole))
        return file

    def _admit(
        self, staged: Staged, last: Delivery, whole: Delivery
    ) -> tuple[IngestedFile, Delivery]:
        """What became of the input, and its path's delivery from now on."""
        shard, shards = staged.shard, self._catalogue[SHARDS]
        source, name = shard.source, shard.source or "The input"
        roles = schema.remember(self._catalogue, staged.roles)
        replacing = self._options.changed == "replace" and not staged.grown
        outgoing = [shards[n] for n in last.shards if n in shards] if replacing else []
        holders = holding(self._catalogue, last)
        if last.contents == whole.contents and not (holders or self._restore):
            message = "holds only rows that were forgotten or replaced; left out"
            return IngestedFile(source, "duplicate", message=message), last
        if holders and last.contents == whole.contents:
            unchanged = replace(last, rows=whole.rows, dropped=whole.dropped)
            forgotten = any(old.forgotten for old in outgoing) or not all(
                number in shards for number in (*last.shards, *last.copy_of)
            )
            intact = not forgotten and all(old.has_rows == shard.has_rows for old in outgoing)
            if intact and len(outgoing) == len(holders) == 1:
                return self._store_afresh(outgoing[0], staged), unchanged
            # Moments give way to rows, or the reverse, unless that would undo a `forget`.
            if intact or not replacing or (forgotten and not self._restore):
                return skipped(source, holders[0]), unchanged

        gone = [old.number for old in outgoing]
        matches = [] if staged.grown else self._copies.matches(self._catalogue, staged, gone)
        originals = self._copies.exact(self._catalogue, staged, matches)
        if not staged.grown and last.contents != whole.contents:
            self._refuse_change(shard, originals)
        originals = originals or reordered(self._catalogue, staged, gone)
        notes = [] if originals else [*staged.notes, *self._refuse_overlap(staged, gone, last)]
        classes = {} if originals else self._within_limits(staged, name)
        message = self._remove(outgoing, name)
        if staged.grown:
            whole = replace(whole, shards=last.shards, copy_of=last.copy_of)
        if originals:
            file = skipped(source, shards[originals[0]])
            file = replace(file, message="; ".join(filter(None, [file.message, message])))
            from_path = [n for n in originals if n in last.shards and n not in whole.shards]
            others = [n for n in originals if n not in last.shards and n not in whole.copy_of]
            whole = replace(whole, shards=whole.shards + from_path, copy_of=whole.copy_of + others)
            return replace(file, replaced=tuple(gone)), whole

        number = self._catalogue.next_number(SHARDS)
        place = min((old.place or old.number for old in outgoing), default=0)
        shard = replace(shard, ingested=now(), arrival=self._arrival, place=place, number=number)
        keys = ROW_KEYS.put(number, staged.keys) if staged.keys else {}
        self._apply(combine(roles, classes, keys, self._catalogue.appended(SHARDS, shard)))
        self._apply(entered(replace(one, shards=[number]) for one in staged.moments))
        whole = replace(whole, shards=[*whole.shards, number])
        self._copies.add(whole.contents, [*whole.shards, *whole.copy_of])
        if equal := next((match for match in matches if match.is_equal), None):
            notes.append(
                f"{name} equals {shards[equal.shards[0]].label}, but its values are so few that "
                "this could be chance, so both count. Times would tell such files apart."
            )
        if back := [state for old in outgoing for state in old.forgotten if state in shard.states]:
            notes.append(f"{name} brings back {listed(back)}, which had been forgotten.")
        if staged.grown:
            message = f"has grown; its first {last.rows:,} rows were ingested before"
            message += "" if holders else ", and stay forgotten"
        outcome: Outcome = "replaced" if outgoing else "added"
        figures = number, shard.rows, shard.dropped
        file = IngestedFile(source, outcome, *figures, message, tuple(notes), replaced=tuple(gone))
        return file, whole

    def _store_afresh(self, old: Shard, staged: Staged) -> IngestedFile:
        """Fresh copies of the same rows mend a damaged shard, and leave its models valid."""
        new = staged.shard
        states = old.states if old.is_tagged else new.states
        mended = replace(old, states=states, folders=old.folders | new.folders)
        self._apply(SHARDS.put(old.number, mended))
        if staged.keys and old.number not in self._catalogue[ROW_KEYS]:
            self._apply(ROW_KEYS.put(old.number, staged.keys))
        return IngestedFile(new.source, "duplicate", old.number, message="unchanged; stored afresh")

    def _refuse_change(self, shard: Shard, originals: Sequence[int]) -> None:
        if self._options.changed != "refuse" or not shard.source:
            return
        earlier = [n for n, old in self._catalogue[SHARDS].items() if old.source == shard.source]
        if earlier and set(earlier).isdisjoint(originals):
            raise InputError(
                Message(
                    f"{shard.source} has changed since it was ingested as shard {earlier[-1]}. "
                    "Pass ",
                    Option("changed", "replace"),
                    " if it corrects that delivery, or ",
                    Option("changed", "add"),
                    " if it holds only new rows.",
                )
            )

    def _refuse_overlap(self, staged: Staged, gone: Sequence[int], last: Delivery) -> list[str]:
        """Refuse a large overlap with stored rows. One that is small or allowed gives a note."""
        overlap = find_overlap(self._index, self._catalogue, staged, gone)
        if overlap is None:
            return []
        labels = [self._catalogue[SHARDS][number].label for number in overlap.rows]
        more = f" and {len(labels) - 3:,} more" if labels[3:] else ""
        problem = (
            f"About {min(sum(overlap.rows.values()), staged.shard.rows):,} of the "
            f"{staged.shard.rows:,} {'new ' * bool(staged.grown)}rows of "
            f"{staged.shard.source or 'the input'} are already in {', '.join(labels[:3])}{more}."
        )
        if self._options.allow_duplicate or not overlap.large:
            return [f"{problem} They now count twice."]
        first = next(iter(overlap.rows))
        remedy: Message | str = f"run `lifestream forget STORE --shard {first} --keep-models` first"
        if first in last.shards and not staged.grown:
            remedy = Message("pass ", Option("changed", "replace"))
        raise InputError(
            Message(
                f"{problem} Take them out of the input or, if it supersedes what is stored, ",
                remedy,
                ". To count them twice, pass ",
                Option("allow_duplicate", True),
                ".",
            )
        )

    def _remove(self, shards: Sequence[Shard], name: str) -> str:
        """Take these shards out of the store, and say so."""
        if not shards:
            return ""
        numbers, rows = [old.number for old in shards], sum(old.rows for old in shards)
        self._apply(removal_of(self._catalogue, numbers, f"{name}, since replaced").change())
        self._apply(erasure("replaced shards"))
        which = ", ".join(f"shard {number}" for number in numbers)
        return f"deleted its last delivery of {counted(rows, 'row')}: {which}"

    def _within_limits(self, staged: Staged, name: str) -> Change:
        where, width = f"With {name}, the store", len(staged.roles.features or ())
        shards = [staged.shard, *self._catalogue[SHARDS].values()]
        if sum(len(shard.states) for shard in shards) > limits.MAX_STATES:
            limits.check_states(where, len({s for shard in shards for s in shard.states}), width)
        known = (self._catalogue[CLASSES] or Classes()).names
        classes = sorted({*known, *staged.classes})
        limits.check_classes(where, len(classes), width)
        return {} if classes == known else CLASSES.put(Classes(classes))

    def _apply(self, change: Change) -> None:
        self.change = combine(self.change, change)
        self._catalogue = self._catalogue.after(change)


def holding(catalogue: Catalogue, delivery: Delivery | None) -> list[Shard]:
    """Those of a delivery's shards that are still in the store."""
    shards, numbers = catalogue[SHARDS], [*delivery.shards, *delivery.copy_of] if delivery else []
    return [shards[number] for number in numbers if number in shards]


def skipped(source: str | None, shard: Shard) -> IngestedFile:
    """The outcome for an input whose rows `shard` already holds."""
    less = ", less the states since forgotten" if shard.forgotten else ""
    less += "" if shard.has_rows else ", as moments only"
    message = f"already in the store as {shard.label}{less}; counted once"
    return IngestedFile(source, "duplicate", shard.number, message=message)
