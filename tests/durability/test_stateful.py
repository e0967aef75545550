"""Any order of steps on files that change, grow, overlap or bring labels, killed at any point."""

import shutil
import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from xxhash import xxh3_128_hexdigest

from lifestream import DataError, InputError, Store
from lifestream.pipeline.records.tables import WAITING
from lifestream_storage.format.shards import SHARDS
from tests.durability import helpers
from tests.durability.helpers import killed_after, table

ROWS = 48
TABLES = [table(i, states, ROWS) for i, states in enumerate(["ab", "a", "bc", "abc", "c", "ca"])]
deaths = st.none() | st.integers(0, 8) | st.integers(0, 30)
names, numbers = st.sampled_from("wxy"), st.integers(0, len(TABLES) - 1)
INGESTS = {
    "changed": st.sampled_from(["refuse", "replace", "replace", "add"]),
    "keep_rows": st.sampled_from([True, True, False]),
    "death": deaths,
    "retry": st.booleans(),
}


@pytest.fixture(autouse=True)
def _clean_packs_however_few_folders(monkeypatch):
    monkeypatch.setattr("lifestream_storage.format.compaction.FEWEST_MEMBERS", 1)


def rows_in(tables):
    return pd.concat([TABLES[number] for number in tables])


def values(entries):
    return {value for entry in entries for value in entry.rows["p"]}


@dataclass(frozen=True)
class Entry:
    """A shard, as it should be."""

    number: int
    name: str
    tables: tuple
    keeps_rows: bool
    forgotten: frozenset = frozenset()

    @property
    def rows(self):
        return (rows := rows_in(self.tables))[~rows["site"].isin(self.forgotten)]


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.location = self.folder / "store"
        self.entries, self.on_disk = [], {}
        self.delivered = {}  # by name: the tables last taken, and the shards made from them

    def teardown(self):
        shutil.rmtree(self.folder)

    def run(self, step, expected, death, retry):
        """A killed step has happened wholly or not at all, and repeating it completes it."""
        with killed_after(10**9 if death is None else death) as died:
            step(Store(self.location, workers=1))
        if died and self.described() != self.describe(expected):
            if not retry:
                assert self.described() == self.describe(self.entries)
                return False
            step(Store(self.location, workers=1))
        elif died and retry:
            with suppress(InputError):  # it had nothing left to do
                step(Store(self.location, workers=1))
        self.entries = expected
        return not died or retry

    def described(self):
        shards = helpers.catalogue_of(self.location)[SHARDS].values()
        return [
            (s.number, Path(s.source).stem, s.states, s.has_rows, sorted(s.forgotten), *s.contents)
            for s in shards
        ]

    def describe(self, entries):
        return [
            (
                e.number,
                e.name,
                Counter(e.rows["site"]),
                e.keeps_rows,
                sorted(e.forgotten),
                content(e.tables),
            )
            for e in entries
        ]

    def assert_gone(self, before):
        assert not helpers.traces(self.location, list(values(before) - values(self.entries)))

    def judged(self, file, name, tables, changed, keep_rows):
        """Hold an outcome to the rules of docs/stores.md. Gives the entries and the delivery."""
        earlier, own = self.delivered.get(name, ((), []))
        last = [entry for entry in self.entries if entry.number in own]
        grown = len(tables) > len(earlier) > 0 and tables[: len(earlier)] == earlier
        must_grow = grown and last and all(entry.keeps_rows == keep_rows for entry in last)
        kept = [entry for entry in self.entries if entry.number not in file.replaced]
        if file.outcome == "refused":
            fresh = values(self.entries).isdisjoint(rows_in(tables[len(earlier) * grown :])["p"])
            known_path = changed == "refuse" and any(e.name == name for e in self.entries)
            assert not (must_grow and fresh)
            assert known_path or not values(self.entries).isdisjoint(rows_in(tables)["p"])
            return self.entries, (earlier, own)

        assert set(file.replaced) <= set(own if changed == "replace" and not must_grow else ())
        if changed == "replace" and not grown and set(earlier).isdisjoint(tables):
            assert list(file.replaced) == [entry.number for entry in last]
        appended = file.rows < ROWS * len(tables) and tables[: len(earlier)] == earlier
        own = own if appended or file.shard in own else []
        if file.rows:
            assert appended or (file.rows == ROWS * len(tables) and not must_grow)
            new = Entry(file.shard, name, tables[len(earlier) * appended :], keep_rows)
            assert values(kept).isdisjoint(values([new]))
            kept, own = [*kept, new], [*own, file.shard]
        assert set(rows_in(tables)["p"]) <= values(kept) | self.forgotten
        return kept, (tables, own)

    @initialize()
    def begin(self):
        self.forgotten = set()
        self.ingest("w", [3], "refuse", True, None, False)

    @rule(name=names, number=numbers, **INGESTS)
    def append(self, name, number, **how):
        if number not in (tables := self.on_disk.get(name, ())):
            self.ingest(name, [*tables, number], **how)

    @rule(name=names, tables=st.lists(numbers, min_size=1, max_size=2, unique=True), **INGESTS)
    def ingest(self, name, tables, changed, keep_rows, death, retry):
        if self.on_disk.get(name) != (tables := tuple(tables)):
            helpers.saved(self.folder, name, rows_in(tables))
            self.on_disk[name] = tables
        options = {"state_column": "site", "changed": changed, "keep_rows": keep_rows}

        def step(store):
            return store.ingest(self.folder / f"{name}.parquet", **options, errors="report")

        # An outcome that is found sound on a copy is what a killed run must come to.
        trial = (
            self.location if death is None else shutil.copytree(self.location, self.folder / "t")
        )
        before, (file,) = self.entries, step(Store(trial, workers=1)).files
        expected, delivery = self.judged(file, name, tables, changed, keep_rows)
        shutil.rmtree(self.folder / "t", ignore_errors=True)
        # Without a kill, this shows that repeating an ingest changes nothing.
        if self.run(step, expected, death, retry or expected == before):
            self.assert_gone(before)
        if self.entries == expected:
            self.delivered[name] = delivery

    @rule(state=st.sampled_from("abc"), death=deaths, retry=st.booleans())
    def forget_state(self, state, death, retry):
        before = self.entries
        held = [entry for entry in before if state in set(entry.rows["site"])]
        after = [replace(e, forgotten=e.forgotten | {state}) if e in held else e for e in before]
        expected = [entry for entry in after if len(entry.rows)]
        if held:
            self.forget({"state": state}, expected, death, retry)

    def forget(self, what, expected, death, retry):
        before = self.entries
        if self.run(lambda store: store.forget(**what), expected, death, retry):
            self.assert_gone(before)
            assert not any(
                "forgotten" in why for m in Store(self.location).models() for why in m.stale
            )
        self.forgotten |= values(before) - values(self.entries)

    @rule(position=st.integers(0, 5), death=deaths, retry=st.booleans())
    def forget_shard(self, position, death, retry):
        if before := self.entries:
            position %= len(before)
            expected = before[:position] + before[position + 1 :]
            self.forget({"shard": before[position].number}, expected, death, retry)

    @rule(hours=st.sampled_from([0, 1]), death=deaths)
    def clean(self, hours, death):
        self.run(lambda store: store.clean(hours), self.entries, death, retry=True)
        assert hours or not helpers.unowned(self.location)

    @rule(death=deaths)
    def fit(self, death):
        store, frames = Store(self.location, workers=1), [entry.rows for entry in self.entries]
        if not frames or pd.concat(frames)["site"].nunique() < 2:
            with pytest.raises(DataError, match="at least two"):
                store.fit(1)
            return
        if death is not None:
            self.run(lambda store: store.fit(1), self.entries, death, retry=False)
        found = store.fit(1, shrinkage=0).eigenvalues
        np.testing.assert_allclose(found, helpers.eigenvalues_of(*frames), rtol=1e-8)
        assert store.verify().ok

    @invariant()
    def holds_each_row_once(self):
        assert self.described() == self.describe(self.entries)
        kept = [entry.rows for entry in self.entries if entry.keeps_rows]
        assert helpers.stored_rows(self.location) == helpers.rows_of(*kept)


DAYS = [table(i, "ab", 8).assign(id=range(8 * i, 8 * i + 8)) for i in range(4)]
ROLES = {"state_column": "site", "key_column": "id", "target": "y"}


class LabelMachine(RuleBasedStateMachine):
    """Rows and labels in any order. Each label is its own number, so none can pass for another."""

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.location, self.fresh = self.folder / "store", iter(np.arange(1, 10**4) / np.pi)
        self.rows, self.waiting, self.paths = {}, {}, []  # labels by key; None is no label
        self.forgotten = set()

    def teardown(self):
        shutil.rmtree(self.folder)

    def held(self):
        catalogue = helpers.catalogue_of(self.location)
        return helpers.stored_labels(self.location), sum(
            w.size for w in catalogue[WAITING].values()
        )

    def frame(self, labels):
        return (
            pd.concat(DAYS)
            .set_index("id", drop=False)
            .loc[list(labels)]
            .assign(y=np.array([*labels.values()], float))
        )

    def expected(self):
        return helpers.labels_of(self.frame(self.rows)), len(self.waiting)

    def run(self, step, death):
        """A killed step has happened wholly or not at all, and repeating it completes it."""
        before = self.held()
        with killed_after(10**9 if death is None else death) as died:
            step(Store(self.location, workers=1))
        if died:
            assert self.held() in (before, self.expected())
            with suppress(InputError):  # it had nothing left to do
                step(Store(self.location, workers=1))

    def send(self, frame, death):
        self.paths.append(helpers.saved(self.folder, len(self.paths), frame.reset_index(drop=True)))
        self.run(lambda store: store.ingest(self.paths[-1], **ROLES, target_type="numeric"), death)

    @rule(day=st.integers(0, 3), labelled=st.sets(st.integers(0, 7)), death=deaths)
    def rows_or_a_copy(self, day, labelled, death):
        if self.forgotten.isdisjoint(keys := DAYS[day]["id"]):
            own = {key: next(self.fresh) if key % 8 in labelled else None for key in keys}
            for key, label in own.items():
                self.rows[key] = self.waiting.pop(key, None) or label or self.rows.get(key)
            self.send(self.frame(own), death)

    @rule(keys=st.sets(st.integers(0, 31), min_size=1), death=deaths)
    def labels(self, keys, death):
        labels = {key: next(self.fresh) for key in keys}
        for key, label in labels.items():
            (self.rows if key in self.rows else self.waiting)[key] = label
        self.send(self.frame(labels)[["id", "site", "y"]], death)

    @precondition(lambda self: self.paths)
    @rule(death=deaths)
    def everything_again(self, death):
        if not self.forgotten:
            self.run(lambda store: store.ingest(self.paths, **ROLES), death)

    @precondition(lambda self: any(key % 2 for key in self.rows))
    @rule(death=deaths)
    def forget_b(self, death):
        self.forgotten |= {key for key in self.rows if key % 2}
        gone = [part.pop(k) for part in (self.rows, self.waiting) for k in list(part) if k % 2]
        self.run(lambda store: store.forget(state="b"), death)
        assert not helpers.traces(self.location, [label for label in gone if label])

    @precondition(lambda self: self.rows)
    @rule(death=deaths)
    def summarise(self, death):
        self.run(lambda store: store.update(), death)
        assert Store(self.location, workers=1).verify().ok

    @invariant()
    def each_row_has_its_last_label(self):
        assert self.held() == self.expected()


def content(tables):
    return xxh3_128_hexdigest(rows_in(tables)[helpers.FEATURES].to_numpy().tobytes()) + "//"


TestMachine, TestLabelMachine = Machine.TestCase, LabelMachine.TestCase
TestMachine.settings = TestLabelMachine.settings = settings(
    max_examples=8,
    stateful_step_count=16,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],
)
