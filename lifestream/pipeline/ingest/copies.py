"""Finding the shards that hold an input whole."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from lifestream.pipeline.ingest.staging import Staged
from lifestream.pipeline.options import IngestOptions
from lifestream.pipeline.records.tables import ROW_KEYS
from lifestream_storage.errors import InputError
from lifestream_storage.format.catalogue import Catalogue
from lifestream_storage.format.deliveries import DELIVERIES
from lifestream_storage.format.identity import features_hash, same_rows
from lifestream_storage.format.shards import SHARDS, Shard
from lifestream_storage.messages import Message, Option


class Copies:
    """The identities in a store: of shards, of what `forget` left of them, and of grown files."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._by_features: dict[str, list[tuple[str, str, Sequence[int]]]] = {}
        for number, shard in catalogue[SHARDS].items():
            self.add(shard.contents | (shard.remains or {}), [number])
        for delivery in catalogue[DELIVERIES].values():
            if len(numbers := [*delivery.shards, *delivery.copy_of]) > 1:
                self.add(delivery.contents, numbers)

    def add(self, contents: Mapping[str, str], shards: Sequence[int]) -> None:
        for content, tags in contents.items():
            self._by_features.setdefault(features_hash(content), []).append((content, tags, shards))

    def exact(
        self, catalogue: Catalogue, new: Shard, ignored: Collection[int], options: IngestOptions
    ) -> Sequence[int]:
        """The shards that hold these rows, in this order and with these states and targets."""
        shards, name = catalogue[SHARDS], new.source or "The input"
        alike, same, known = [], [], set()
        for content, tags in new.contents.items():
            for theirs, their_tags, numbers in self._by_features.get(features_hash(content), ()):
                stored = all(number in shards and number not in ignored for number in numbers)
                if stored and same_rows(content, theirs):
                    alike.append(shards[numbers[0]])
                    if their_tags == tags:
                        same.append(numbers)
                        known.add(content)
        if same and len(known) < len(new.contents):
            raise InputError(
                f"{name} summarises some files that {shards[same[0][0]].label} already holds, and "
                "some new ones. Summarise only the new files, or `forget` that shard first."
            )
        if alike and not same and not options.allow_duplicate:
            remedy: Option | str = f"`forget --shard {alike[0].number}` first"
            if new.source and alike[0].source == new.source:
                remedy = Option("changed", "replace")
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
        return same[0] if same else []

    def reordered(self, catalogue: Catalogue, new: Staged, ignored: Collection[int]) -> list[int]:
        """The shard that holds these rows in another order, or rounded to float32, if one does."""
        digest, keys = new.keys and new.keys.digest, catalogue[ROW_KEYS].items()
        return [n for n, old in keys if digest and old.digest == digest and n not in ignored][:1]
