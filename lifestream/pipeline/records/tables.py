"""The registry of what the steps store: one record type and one `Table` for each kind.

A record's methods say what a removal of rows does to it, how `verify --repair` mends it, and what
its damage is called. See `Record` for their defaults, and docs/store-format.md for the format.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from lifestream.core.extremes.bounds import Fences
from lifestream.core.summarising.kernel import Product
from lifestream.pipeline.options import FitOptions
from lifestream_storage.format.catalogue import (
    REPAIR,
    Catalogue,
    Change,
    Folders,
    Json,
    Owner,
    Record,
    Removal,
    Slot,
    Table,
)
from lifestream_storage.format.codec import from_json
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shards import SHARDS
from lifestream_storage.roles import Roles


@dataclass(frozen=True)
class RolesRecord(Roles, Record):
    """How files are read unless the caller says otherwise."""


@dataclass(frozen=True)
class Classes(Record):
    """Every class of the target that was ever ingested."""

    names: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class LabelFile(Record):
    """The version of a file of labels that was last ingested."""

    rows: int
    digest: str
    fingerprint: str = ""


@dataclass(frozen=True)
class WaitingRecord(Record):
    """Labels whose rows have not come. Its folder "labels" holds a `LabelSet`."""

    target: tuple[str, ...]
    target_type: Literal["class", "numeric"] | None
    arrivals: int
    """The greatest `LabelSet.arrival` among them."""
    size: int = 0
    folders: dict[str, str] = field(default_factory=dict)

    def invalidated(self, key: str, removal: Removal) -> Self:
        return self

    def remedy(self, at: Owner, catalogue: Catalogue) -> tuple[str, str]:
        remedy = f"{REPAIR} drops them. Then ingest their files again, with `--replace`."
        return "the labels that wait for their rows", remedy


@dataclass(frozen=True, kw_only=True)
class KeysRecord(Folders):
    """A shard's row keys. `Hashed` describes the figures."""

    size: int
    share: float
    pairs: float
    digest: str = ""

    def invalidated(self, key: int, removal: Removal) -> Self | None:
        return None if key in removal.shrunk else self

    def remedy(self, at: Owner, catalogue: Catalogue) -> tuple[str, str]:
        remedy = f"{REPAIR} drops them, and they are made again if the shard has rows."
        return f"the row keys of {catalogue[SHARDS][at.key].label}", remedy

    def repaired(self, at: Owner, repository: Repository, catalogue: Catalogue) -> Change:
        return rehashed(catalogue, at.key, None)


def rehashed(catalogue: Catalogue, shard: int, keys: KeysRecord | None) -> Change:
    """The change that gives a shard other row keys, and drops the merged copies of its old ones."""
    merged = [path for path, run in catalogue[ROW_INDEX].items() if shard in run.shards]
    return ROW_KEYS.put(shard, keys) | catalogue.dropped(ROW_INDEX, merged)


@dataclass(frozen=True, kw_only=True)
class IndexRecord(Folders):
    """The row keys of several shards, merged."""

    shards: list[int]
    size: int

    def invalidated(self, key: str, removal: Removal) -> Self | None:
        return self if set(removal.shrunk).isdisjoint(self.shards) else None


@dataclass(frozen=True)
class Basis:
    """Names the feature map that a model's moments were formed under."""

    name: str
    width: int
    space: str | None = None


@dataclass(frozen=True, kw_only=True)
class BasisRecord(Folders):
    """The frozen feature map that new fits reuse."""

    name: str
    width: int
    space: str | None = None
    version: int
    """The commit whose rows it was found from."""

    def invalidated(self, key: str, removal: Removal) -> Self | None:
        shards = removal.catalogue[SHARDS]
        arrivals = (shards[n].arrival for numbers in removal.rows.values() for n in numbers)
        return None if any(arrival <= self.version for arrival in arrivals) else self


@dataclass(frozen=True, kw_only=True)
class MomentsRecord(Folders):
    """The cached summary of one state over some of its shards."""

    state: str
    shards: list[int]
    basis: str | None = None
    product: Product = "float64"
    fences: Fences | None = None
    """Values beyond them are gaps. None in formats 1 and 2, whose summaries are not used, as they
    have no probe and may lack rows."""
    only_labelled: bool = False
    """Whether it is of just the labelled rows of partly labelled shards."""

    def after_labels(self, key: str, rows: Mapping[str, Collection[int]]) -> Self | None:
        return self if set(rows.get(self.state, ())).isdisjoint(self.shards) else None

    def invalidated(self, key: str, removal: Removal) -> Self | None:
        return None if removal.touches(self.state, self.shards) else self

    def remedy(self, at: Owner, catalogue: Catalogue) -> tuple[str, str]:
        first, *others = self.shards
        more = f" and {len(others):,} more" if others else ""
        name = f"the moments of state {self.state!r} in shard {first}{more}"
        return name, f"{REPAIR} drops them, and they are computed again when needed."


@dataclass(frozen=True, kw_only=True)
class PredictorSumsRecord(Folders):
    """The sample and the folds' moments from which the last predictor was learned."""

    shards: dict[str, list[int]]
    """For each state, the shards that they cover."""
    features: str
    """Names the features that they are of."""

    def invalidated(self, key: str, removal: Removal) -> Self | None:
        return None if any(removal.touches(*item) for item in self.shards.items()) else self

    def after_labels(self, key: str, rows: Mapping[str, Collection[int]]) -> Self | None:
        return self if all(set(rows[s]).isdisjoint(self.shards.get(s, ())) for s in rows) else None

    def remedy(self, at: Owner, catalogue: Catalogue) -> tuple[str, str]:
        return "the predictor's sums", f"{REPAIR} drops them, and the next fit makes them again."


@dataclass(frozen=True, kw_only=True)
class ModelRecord(Folders):
    """A model version. It learned from the `states` as of commit `version`, less `left_out`."""

    fitted: str
    settings: Json
    """Read them through `options`."""
    version: int
    states: list[str] | None = None
    """None stands for all."""
    window: int | None = None
    left_out: dict[str, list[int]] = field(default_factory=dict)
    accepted: list[str] = field(default_factory=list)
    basis: Basis | None = None
    k: int
    dependence: float
    n_states: int
    rows: int
    notes: list[str] = field(default_factory=list)
    reference: int | None = None
    """For an automatic refit, the last model before it that was not one."""
    stale: list[str] = field(default_factory=list)
    """What it learned from that has since been removed or retagged."""
    lost: bool = False
    """Its files were damaged. The record stays, as checks and rollbacks name it."""

    @property
    def options(self) -> FitOptions:
        """Those of its fit, including any that did not exist then."""
        return from_json(FitOptions, self.settings | {"window": self.window})

    def learned_from(self, removal: Removal) -> bool:
        shards = removal.catalogue[SHARDS]
        return any(
            shards[number].arrival <= self.version
            for state, numbers in removal.rows.items()
            if self.states is None or state in self.states
            for number in set(numbers).difference(self.left_out.get(state, ()))
        )

    def invalidated(self, key: int, removal: Removal) -> Self:
        if removal.reason in self.stale or not self.learned_from(removal):
            return self
        return replace(self, stale=[*self.stale, removal.reason])

    def repaired(self, at: Owner, repository: Repository, catalogue: Catalogue) -> Change:
        notes = ["Its files were damaged, and it has been written off."]
        return MODELS.put(at.key, replace(self, lost=True, notes=notes))

    def remedy(self, at: Owner, catalogue: Catalogue) -> tuple[str, str]:
        remedy = f"`lifestream fit` learns a new model, and {REPAIR} writes this one off."
        return f"model {at.key}", remedy


@dataclass(frozen=True)
class CurrentModel(Record):
    model: int | None = None
    earlier: list[int] = field(default_factory=list)
    """The models that `rollback` returns to, the most recent last."""
    to_refit: ModelRecord | None = None
    """The current model that `forget` deleted, until one has been fitted in its place."""


@dataclass(frozen=True)
class OfModel(Folders):
    """Something made from the rows of the model whose number is its key. It goes with the rows."""

    def invalidated(self, key: int, removal: Removal) -> Self | None:
        return None if removal.catalogue[MODELS][key].learned_from(removal) else self


@dataclass(frozen=True, kw_only=True)
class CheckRecord(Folders):
    """One check in the history. Its folder "findings" has the figures."""

    time: str
    model: int
    version: int
    floor: float | None = None
    verdicts: dict[str, int] = field(default_factory=dict)
    """How many there were of each."""
    drifted: list[str] = field(default_factory=list)
    novel: int = 0
    """How many findings had a novel column."""

    def invalidated(self, key: int, removal: Removal) -> Self:
        return self

    def repaired(self, at: Owner, repository: Repository, catalogue: Catalogue) -> Change:
        """Its rows are judged again, and those that drifted stay out of fits until then."""
        windows = catalogue[WINDOWS].items()
        unjudged = {s: replace(w, model=None) for s, w in windows if w.check == at.key}
        return CHECKS.put(at.key, None) | WINDOWS.put_all(unjudged)


@dataclass(frozen=True)
class Window(Record):
    """Which of one state's shards have a verdict."""

    model: int | None = None
    checked: list[int] = field(default_factory=list)
    """The shards that were checked against `model`."""
    latest: list[int] = field(default_factory=list)
    """Those of the last verdict, which `check` gave under `floor`."""
    drifted: list[int] = field(default_factory=list)
    """Those that drifted, under any model."""
    check: int = 0
    floor: float | None = None
    novel: list[int] = field(default_factory=list)
    """Those with a novel column, under any model."""
    undecided: list[int] = field(default_factory=list)
    dismissed: list[int] = field(default_factory=list)
    """Those that the user called harmless. They are not judged again."""

    @property
    def flagged(self) -> set[int]:
        return {*self.drifted, *self.novel}

    @property
    def doubted(self) -> set[int]:
        """The shards whose verdict was not harmless."""
        return self.flagged.union(self.undecided)

    def without(self, shards: Collection[int]) -> Self | None:
        """The record less the verdicts on these shards, or None if that leaves none."""
        lists = {name: own for name, own in vars(self).items() if isinstance(own, list)}
        left: Json = {name: [n for n in own if n not in shards] for name, own in lists.items()}
        return replace(self, **left) if any(left.values()) else None

    def invalidated(self, key: str, removal: Removal) -> Self | None:
        return self.without(removal.rows[key]) if key in removal.rows else self

    def after_labels(self, key: str, rows: Mapping[str, Collection[int]]) -> Self:
        """Those rows are due for a check again. Any that were flagged stay so until then."""
        if (due := set(rows.get(key, ()))).isdisjoint(self.checked):
            return self
        checked, latest = (sorted(set(shards) - due) for shards in (self.checked, self.latest))
        return replace(self, checked=checked, latest=latest)


@dataclass(frozen=True)
class RefitRecord(Record):
    """What the gate decided about one automatic refit."""

    time: str
    previous: int
    promoted: int | None = None
    """The new model. None if it was refused."""
    reasons: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class EvaluationRecord(Folders):
    evaluated: str
    version: int
    rows: int


@dataclass(frozen=True, kw_only=True)
class _OfSeries(Folders):
    """Something made from the order of all the rows up to `last_shard`."""

    last_shard: int

    def covers(self, removal: Removal) -> bool:
        shards = removal.catalogue[SHARDS]
        return any(n <= self.last_shard and shards[n].has_rows for n in removal.shrunk)


@dataclass(frozen=True, kw_only=True)
class HMMStatisticRecord(_OfSeries):
    ordering: Json
    timed: bool

    def invalidated(self, key: str, removal: Removal) -> Self | None:
        return None if self.covers(removal) else self


@dataclass(frozen=True, kw_only=True)
class HMMRecord(_OfSeries):
    """A hidden Markov model. Its folders other than "model" are made from samples of the rows."""

    version: int
    """The model's number."""
    created: str
    method: str
    n_states: int
    rows: int
    stale: bool = False

    def invalidated(self, key: str, removal: Removal) -> Self:
        if not self.covers(removal):
            return self
        return replace(self, stale=True, folders={"model": self.folders["model"]})


@dataclass(frozen=True)
class HMMTagRecord(Record):
    version: int
    """The model whose regimes are the shard's states."""
    viterbi: bool = False

    def invalidated(self, key: int, removal: Removal) -> Self | None:
        return None if key in removal.emptied else self


@dataclass(frozen=True)
class HMMCheckRecord(Record):
    created: str
    shards: list[str]
    """Their content hashes."""
    result: Json
    """A `Checked`, as JSON."""


@dataclass(frozen=True)
class Erasure(Record):
    """A removal that is committed, but whose bytes may still be on the disk."""

    id: str


ROLES = Slot("settings", "roles", RolesRecord)
CLASSES = Slot("settings", "classes", Classes)
CURRENT = Slot("settings", "current", CurrentModel)
BASIS = Slot("settings", "basis", BasisRecord)
RUNNING_SUMS = Slot("tallies", "current", Folders)
PREDICTOR_SUMS = Slot("predictor_sums", "current", PredictorSumsRecord)
ROW_KEYS = Table("row_keys", int, KeysRecord, belongs_to=SHARDS)
ROW_INDEX = Table("row_index", str, IndexRecord)  # by folder
LABEL_FILES = Table("label_files", str, LabelFile)  # by path or URL
WAITING = Table("waiting_labels", str, WaitingRecord)  # by the parts that name their rows
MOMENTS = Table("moments", str, MomentsRecord)  # by folder ID
MODELS = Table("models", int, ModelRecord)
CALIBRATIONS = Table("calibrations", int, OfModel, belongs_to=MODELS)
ALIGNMENTS = Table(
    "alignments", int, OfModel, belongs_to=MODELS
)  # a folder for each set of options
CHECKS = Table("checks", int, CheckRecord)
WINDOWS = Table("windows", str, Window)  # by state
REFITS = Table("refits", int, RefitRecord)
EVALUATIONS = Table("evaluations", str, EvaluationRecord)  # by a hash of the options
HMM_STATISTICS = Table("hmm_statistics", str, HMMStatisticRecord)  # by the model's name
HMM_MODELS = Table("hmm_models", str, HMMRecord)  # by name
HMM_TAGS = Table("hmm_tags", int, HMMTagRecord, belongs_to=SHARDS)
HMM_CHECKS = Table("hmm_checks", int, HMMCheckRecord)
ERASURES = Table("erasures", str, Erasure)  # by what was removed
