"""The cached summaries of each state over some of its shards, and what is still to read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

from lifestream.core.arrays import Array
from lifestream.core.kernel import Product
from lifestream.core.states import Summary
from lifestream.pipeline.records import codec
from lifestream_storage.format.catalogue import Catalogue, Change, Record
from lifestream_storage.format.repository import Repository


@dataclass(frozen=True)
class Prefilter:
    """A frozen prefilter for wide rows: the array "prefilter" in `folder`."""

    name: str
    folder: str
    width: int

    def read(self, repository: Repository) -> Array:
        return repository.folder(self.folder)["prefilter"]


@dataclass(frozen=True)
class Need:
    """A summary that is wanted, and how to come by it."""

    state: str
    shards: tuple[int, ...]
    """All that it covers. Either all have targets, or none has."""
    parts: tuple[str, ...]
    """Folders with summaries of some of the shards."""
    unread: tuple[int, ...]
    """The other shards."""
    exact: bool = True
    """Whether all the parts come from float64 products."""

    @property
    def met(self) -> bool:
        return len(self.parts) == 1 and not self.unread


class SummaryCache:
    """The table "moments", in one basis."""

    def __init__(self, catalogue: Catalogue, basis: Prefilter | None) -> None:
        self._catalogue, self._basis = catalogue, basis.name if basis else None
        self._by_state: dict[str, dict[str, Record]] = {}
        for key, piece in catalogue["moments"].items():
            if piece["basis"] == self._basis:
                self._by_state.setdefault(piece["state"], {})[key] = piece

    def needs(self, state: str, shards: Sequence[int], *, exact: bool) -> list[Need]:
        """Labelled and unlabelled rows are kept apart, since their sum has no targets."""
        records = self._catalogue["shards"]
        split = [[n for n in shards if records[str(n)]["labelled"] == b] for b in (True, False)]
        return [self._need(state, same, exact) for same in split if same]

    def _need(self, state: str, shards: Sequence[int], exact: bool) -> Need:
        left, parts, products = set(shards), [], set()
        stored = self._by_state.get(state, {}).values()
        for piece in sorted(stored, key=lambda piece: -len(piece["shards"])):
            if left.issuperset(piece["shards"]) and not (exact and piece["product"] != "float64"):
                left.difference_update(piece["shards"])
                parts.append(piece["folders"]["summary"])
                products.add(piece["product"])
        unread = []
        for number in sorted(left):
            if given := self._catalogue["shards"][str(number)]["folders"].get(f"summary:{state}"):
                parts.append(given)
            else:
                unread.append(number)
        return Need(state, tuple(shards), tuple(parts), tuple(unread), "float32" not in products)

    def added(self, made: Mapping[str, Need], product: Product) -> Change:
        """The change that enters new folders, and retires the pieces that they contain."""
        table: dict[str, Record | None] = {}
        for path, need in made.items():
            covered = set(need.shards)
            for key, piece in self._by_state.get(need.state, {}).items():
                if covered.issuperset(piece["shards"]):
                    table[key] = None
            exact = need.exact and (product == "float64" or not need.unread)
            table[path.rpartition("/")[2].removesuffix(".zarr")] = {
                "state": need.state,
                "shards": need.shards,
                "basis": self._basis,
                "product": "float64" if exact else "float32",
                "folders": {"summary": path},
            }
        return {"moments": table}


def read_summary(repository: Repository, parts: Iterable[str], *, samples: bool = True) -> Summary:
    """The sum of the summaries in these folders."""
    skip = () if samples else ("sample",)
    return reduce(add, (codec.load(repository, path, Summary, skip=skip) for path in parts))
