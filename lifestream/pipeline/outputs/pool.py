"""A model's alignment, which is learned from its rows and stored on first use."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from hashlib import sha256
from typing import TypeVar

import numpy as np

from lifestream.adapt.aligning.alignment import Alignment, Effects
from lifestream.adapt.aligning.design import Design
from lifestream.adapt.aligning.learning import learn_alignment
from lifestream.adapt.aligning.rows import Block, Blocks, Draw, Draws, in_order
from lifestream.adapt.aligning.settings import AlignSettings
from lifestream.adapt.aligning.state_map import StateMap
from lifestream.adapt.aligning.verdict import Verdict, judge
from lifestream.core.arrays import Array
from lifestream.core.errors import DataError
from lifestream.core.extremes.bounds import LARGEST, Bounds
from lifestream.core.features.encoding import Encoding
from lifestream.core.features.feature_map import FeatureMap
from lifestream.core.moments import Moments
from lifestream.core.states import States
from lifestream.core.wording import listed
from lifestream.life.model import Model
from lifestream.pipeline.context import Context
from lifestream.pipeline.models.versions import load_model
from lifestream.pipeline.moments.basis import model_basis
from lifestream.pipeline.moments.cache import read_summary
from lifestream.pipeline.moments.spans import Span, divide
from lifestream.pipeline.moments.step import gather
from lifestream.pipeline.outputs.options import PoolOptions
from lifestream.pipeline.records import row_status
from lifestream.pipeline.records.schema import columns_of, roles_of
from lifestream.pipeline.records.tables import ALIGNMENTS, CLASSES, MODELS, OfModel
from lifestream.pipeline.streaming import ticked
from lifestream_storage.batch import Batch, Labels
from lifestream_storage.errors import InputError
from lifestream_storage.format import codec
from lifestream_storage.format.catalogue import Catalogue, Change
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shard_reader import ShardReader
from lifestream_storage.format.shards import SHARDS, Shard
from lifestream_storage.messages import Message, Option

T = TypeVar("T")
TASK_MEMORY = 250 << 20
"""For the states' samples, twice over while they merge, and a block of rows."""


@dataclass(frozen=True, eq=False)
class Pooled:
    """What the store keeps. The design's feature map is the model's, and is not kept twice."""

    alignment: Alignment
    effects: tuple[Effects, ...]
    """Of the learning states: those that were learned from, and any that lack the target."""
    verdict: Verdict

    def maps(self, names: Collection[str]) -> dict[str, StateMap]:
        """Those of the learning states among these."""
        return {k: v for some in self.effects for k, v in self.alignment.maps(some, names).items()}

    @property
    def refused(self) -> dict[str, str]:
        return {name: why for some in self.effects for name, why in some.refused.items()}

    def with_features(self, feature_map: FeatureMap) -> Pooled:
        design = replace(self.alignment.design, feature_map=feature_map)
        return replace(self, alignment=replace(self.alignment, design=design))


@dataclass(frozen=True)
class Weighing:
    """How a batch becomes blocks: which rows are learned from, and with what target."""

    control: str | None = None
    classes: tuple[str, ...] = ()
    targets: int = 0
    timed: bool = False
    """Whether the time follows the features, as their run order."""

    def blocks(self, batch: Batch, states: Collection[str] | None) -> Blocks:
        assert batch.state is not None
        whole, codes = self.block(batch), batch.state.codes
        order = np.argsort(codes, stable=True)
        for rows in (
            np.split(order, np.flatnonzero(np.diff(codes[order])) + 1) if len(order) else ()
        ):
            name = batch.state.names[codes[rows[0]]]
            if states is None or name in states:
                yield name, whole if len(rows) == len(whole) else whole[rows]

    def block(self, batch: Batch) -> Block:
        rows, target = with_time(batch) if self.timed else batch.features, batch.target
        if self.control is not None or self.classes:
            places = {name: i for i, name in enumerate(self.classes or [self.control])}
            numbers = np.full(len(rows), -1.0)
            if isinstance(target, Labels):
                numbers = np.array([places.get(name, -1.0) for name in target.names])[target.codes]
            return Block.of(rows, numbers >= 0, numbers[:, None] if self.classes else None)
        if not self.targets:
            return Block.of(rows)
        if isinstance(target, np.ndarray):
            return Block.of(rows, None, target)
        return Block.of(rows, np.zeros(len(rows)), np.zeros((len(rows), self.targets)))


def with_time(batch: Batch) -> Array:
    """The features, followed by the time as a number. Dates count in seconds."""
    if (time := batch.time) is None:
        raise InputError(Message(Option("order_column"), " names a time that some rows lack."))
    numbers = time.astype(np.int64) / 1e9 if time.dtype.kind == "M" else time
    return np.hstack([batch.features, numbers[:, None]], dtype=float)


@dataclass(frozen=True)
class StoredRows:
    """Some of the store's rows, as an alignment's `Source`."""

    context: Context
    shards: Mapping[int, Shard]
    rows: Mapping[str, Sequence[int]]
    """The shards of each state."""
    weighing: Weighing
    encoding: Encoding | None = field(repr=False)

    def total(self, task: Callable[[Blocks], T], states: Collection[str] | None = None) -> T:
        wanted: dict[int, set[str]] = {}
        for name in self.rows if states is None else states:
            for number in self.rows[name]:
                wanted.setdefault(number, set()).add(name)
        compute, shards = self.context.compute, [self.shards[number] for number in sorted(wanted)]
        read = partial(_read, self.context.repository, self.weighing, self.encoding, wanted, task)
        with compute.progress("Aligning states", None) as advance:
            spans = divide(shards, compute.slots(TASK_MEMORY))
            totals: list[T] = compute.reduce(read, [spans], need=TASK_MEMORY, advance=advance)
        return totals[0]


def _read(
    repository: Repository,
    weighing: Weighing,
    encoding: Encoding | None,
    wanted: Mapping[int, Collection[str]],
    task: Callable[[Blocks], T],
    spans: Sequence[Span],
) -> T:
    def blocks() -> Blocks:
        for shard, start, stop in spans:
            states = wanted[shard.number]
            if shard.has_rows:
                reader = ShardReader(repository, shard, any_order=True)
                for batch in ticked(reader.batches(start, stop, states=states)):
                    yield from weighing.blocks(batch, states)
            elif not start:
                for name in states:
                    summary = read_summary(repository, [shard.folders[f"summary:{name}"]])
                    for batch, weights in _stand_ins(summary.moments, encoding):
                        block = weighing.block(batch)
                        yield (
                            name,
                            replace(
                                block, weights=block.weights * weights, size=round(weights.sum())
                            ),
                        )

    return task(blocks())


def _stand_ins(moments: Moments, encoding: Encoding | None) -> Iterator[tuple[Batch, np.ndarray]]:
    """For each class, weighted rows that have its mean and the classes' common covariance.

    A column gets back the variance that filling its gaps took. Categories are given as gaps.
    """
    width, targets = moments.n_columns, moments.n_targets
    categories = [category.column for category in encoding.categories] if encoding else []
    used = [*range(width), *range(moments.n_features, moments.n_features + targets)]
    covariance = moments.scatter[np.ix_(used, used)] / moments.count
    scale = np.sqrt(np.maximum(covariance.diagonal(), np.finfo(float).tiny))
    values, vectors = np.linalg.eigh(covariance / scale / scale[:, None])
    steps = (scale[:, None] * vectors * np.sqrt(values.clip(0) * len(used))).T
    observed = 1 - moments.missing() / moments.count
    steps[:, :width] /= np.sqrt(np.where(observed > 1e-6, observed, np.nan))
    for i, count in enumerate(moments.counts):
        rows = moments.means[i, used] + np.vstack([steps, -steps])
        rows[:, categories] = np.nan
        labels = (
            Labels(np.full(len(rows), i, np.int32), moments.classes) if moments.classes else None
        )
        batch = Batch(rows[:, :width], target=rows[:, width:] if targets else labels)
        yield batch, np.full(len(rows), count / len(rows))


def load_pooled(context: Context, number: int, options: PoolOptions) -> Pooled:
    """A model's alignment with these options. Call it in a `retried` step."""
    repository, catalogue = context.repository, context.repository.read()
    model = load_model(repository, catalogue, number)
    design = _design(catalogue, model, options)
    chosen = codec.to_json(PoolOptions.of(options))
    chosen["covariates"] = sorted(set(options.covariates))
    key = sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:16]
    if path := catalogue[ALIGNMENTS].get(number, OfModel()).folders.get(key):
        return repository.load(path, Pooled).with_features(design.feature_map)
    if stale := catalogue[MODELS][number].stale:
        raise DataError(
            f"This needs model {number}'s rows, but it learned from {stale[0]}. Fit again."
        )
    rows = row_status.learned(catalogue, number)
    pooled = _learn(context, catalogue, rows, design, options)
    path = repository.save("alignments", pooled.with_features(FeatureMap()))

    def decide(latest: Catalogue) -> Change:
        row_status.require_unchanged(catalogue, latest, row_status.shards_in(rows))
        folders = latest[ALIGNMENTS].get(number, OfModel()).folders
        if key in folders or number not in latest[MODELS]:
            return {}
        return ALIGNMENTS.put(number, OfModel(folders | {key: path}))

    repository.commit(decide, [path])
    return pooled


def _design(catalogue: Catalogue, model: Model, options: PoolOptions) -> Design:
    model.feature_map.require_linear("Aligning")
    columns, roles, order = columns_of(catalogue), roles_of(catalogue), options.order_column
    encoding, bounds = replace(model.encoder, reference=None), model.bounds
    if unknown := [name for name in options.covariates if name not in columns]:
        problem = f" must be among the store's features, and {listed(unknown)} is not."
        raise InputError(Message(Option("covariates"), problem))
    for option, given in ("covariates", options.covariates), ("order_column", order):
        if given and not model.feature_map.by_column:
            raise InputError(Message(Option(option), " cannot be used in rows this wide."))
    if timed := order is not None and order == roles.time_column:
        columns = (*columns, str(order))
        fill, missing = np.append(encoding.fill, 0), np.append(encoding.most_missing, 0)
        encoding = replace(encoding, fill=fill, most_missing=missing)
        bounds = bounds and Bounds(np.append(bounds.low, -LARGEST), np.append(bounds.high, LARGEST))
    elif order and order not in {*columns} - {*options.covariates, *roles.categorical}:
        problem = " must be the store's time column, or a feature of numbers. Ingest with "
        raise InputError(
            Message(Option("order_column"), problem, Option("time_column", order), ".")
        )
    return Design(
        columns,
        tuple(sorted(set(map(columns.index, options.covariates)))),
        columns.index(order) if order else None,
        controlled=options.control is not None,
        crossed=len(roles.state_columns) > 1,
        timed=timed,
        feature_map=replace(model.feature_map, encoding=encoding),
        bounds=bounds,
    )


def _learn(
    context: Context,
    catalogue: Catalogue,
    rows: Mapping[str, Sequence[int]],
    design: Design,
    options: PoolOptions,
) -> Pooled:
    shards = {number: catalogue[SHARDS][number] for number in row_status.shards_in(rows)}
    if (
        options.control is None
        and options.mix == "auto"
        and any(s.labelled for s in shards.values())
    ):
        classes = tuple(sorted(known.names)) if (known := catalogue[CLASSES]) else ()
        design = replace(
            design, classes=classes, targets=0 if classes else len(roles_of(catalogue).target)
        )
    has_rows = all(shard.has_rows for shard in shards.values())
    if not has_rows and set(design.covariates) & set(design.categories):
        raise InputError(
            Message(Option("covariates"), " must hold numbers, as some rows are not kept.")
        )
    weighing = Weighing(options.control, design.classes, design.targets, design.timed)
    source = StoredRows(context, shards, rows, weighing, design.feature_map.encoding)
    draws = in_order(source.total(Draws.of))
    require_controls(draws, options.control)
    usable = {name: draw for name, draw in draws.items() if draw.learned_count}
    alignment, effects = learn_alignment(source, usable, design, AlignSettings.of(options))
    pooled = Pooled(alignment, (effects,), Verdict((), None, None, None, None, {}))
    if unlabelled := draws.keys() - usable.keys():
        source = replace(source, weighing=Weighing(timed=design.timed))
        later = alignment.later(source, in_order(source.total(Draws.of, unlabelled)))
        pooled = replace(pooled, effects=(effects, later))
    verdict = judge(alignment, pooled.maps(draws.keys()), pooled.refused, draws)
    return replace(pooled, verdict=verdict)


def require_controls(draws: Mapping[str, Draw], control: str | None) -> None:
    lacking = sorted(name for name, draw in draws.items() if not draw.learned_count)
    if lacking and control is not None:
        problem = f": there are no rows of the class {control!r} in {listed(lacking)}."
        raise InputError(Message(Option("control"), problem))


def stored_map(
    context: Context, number: int, state: str, options: PoolOptions
) -> tuple[StateMap, Alignment, dict[str, str]]:
    """The map of any state in the store, of the model's features; and why, if it is refused."""
    pooled, catalogue = load_pooled(context, number, options), context.repository.read()
    alignment, design = pooled.alignment, pooled.alignment.design
    if maps := pooled.maps([state]):
        return maps[state], alignment, {s: why for s, why in pooled.refused.items() if s == state}
    rows = {state: _shards_of(catalogue, state)}
    weighing = Weighing(options.control, timed=design.timed)
    source = StoredRows(context, catalogue[SHARDS], rows, weighing, design.feature_map.encoding)
    require_controls(draws := in_order(source.total(Draws.of)), options.control)
    effects = alignment.later(source, draws)
    return alignment.maps(effects)[state], alignment, effects.refused


def one_state(context: Context, catalogue: Catalogue, number: int, state: str) -> States:
    """All the rows that the store has of a state, as a model's features."""
    model, basis = load_model(context.repository, catalogue, number), model_basis(catalogue, number)
    rows = {state: _shards_of(catalogue, state)}
    return model.feature_map.over(gather(context, catalogue, rows, basis, bounds=model.bounds))


def _shards_of(catalogue: Catalogue, state: str) -> Sequence[int]:
    if state not in (rows := row_status.everything(catalogue)):
        raise InputError(f"There is no state {state!r}, only {listed(sorted(rows))}.")
    return rows[state]
