"""Any order of steps, each killed at any point, against a list in memory."""

import shutil
import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from lifestream import DataError, InputError, Store
from lifestream_storage.format.shards import SHARDS
from tests.durability import helpers
from tests.durability.helpers import killed_after, table

TABLES = [table(i, states, 24) for i, states in enumerate(["ab", "a", "bc", "abc", "c", "ca"])]
deaths = st.none() | st.integers(0, 8) | st.integers(0, 30)


@dataclass(frozen=True)
class Entry:
    name: str
    table: int
    keeps_rows: bool
    forgotten: frozenset = frozenset()

    @property
    def rows(self):
        return TABLES[self.table][~TABLES[self.table]["site"].isin(self.forgotten)]


def after_ingest(entries, new, changed):
    """The rules of docs/stores.md. None is a refusal."""
    earlier = [entry for entry in entries if entry.name == new.name]
    if changed == "replace":
        if earlier == [new]:
            return entries
        entries = [entry for entry in entries if entry not in earlier]
    elif changed == "refuse" and earlier and all(e.table != new.table for e in earlier):
        return None
    return entries if any(entry.table == new.table for entry in entries) else [*entries, new]


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.location = self.folder / "store"
        self.entries, self.on_disk, self.erased = [], {}, True

    def teardown(self):
        shutil.rmtree(self.folder)

    def run(self, step, expected, death, retry):
        """A killed step has happened wholly or not at all, and repeating it completes it."""
        with killed_after(10**9 if death is None else death) as died:
            if expected is None:
                with pytest.raises(InputError):
                    step(Store(self.location, workers=1))
            else:
                step(Store(self.location, workers=1))
        expected = self.entries if expected is None else expected
        if died and self.described() != self.describe(expected):
            if not retry:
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
            (Path(s.source).stem, s.states, s.has_rows, sorted(s.forgotten), *s.contents)
            for s in shards
        ]

    def describe(self, entries):
        return [
            (e.name, Counter(e.rows["site"]), e.keeps_rows, sorted(e.forgotten), CONTENTS[e.table])
            for e in entries
        ]

    def assert_gone(self, before):
        left = {value for entry in self.entries for value in entry.rows["p"]}
        gone = {value for entry in before for value in entry.rows["p"]} - left
        assert not helpers.traces(self.location, list(gone))

    @initialize()
    def begin(self):
        self.ingest("w", 3, "refuse", True, None, False)

    @rule(
        name=st.sampled_from("wxyz"),
        number=st.integers(0, len(TABLES) - 1),
        changed=st.sampled_from(["refuse", "replace", "replace", "add"]),
        keep_rows=st.sampled_from([True, True, False]),
        death=deaths,
        retry=st.booleans(),
    )
    def ingest(self, name, number, changed, keep_rows, death, retry):
        if self.on_disk.get(name) != number:
            helpers.saved(self.folder, name, TABLES[number])
            self.on_disk[name] = number
        before, path = self.entries, self.folder / f"{name}.parquet"
        expected = after_ingest(before, Entry(name, number, keep_rows), changed)
        options = {"state_column": "site", "changed": changed, "keep_rows": keep_rows}
        if self.run(lambda store: store.ingest(path, **options), expected, death, retry):
            self.assert_gone(before)

    @rule(state=st.sampled_from("abc"), death=deaths, retry=st.booleans())
    def forget_state(self, state, death, retry):
        before = self.entries
        held = [entry for entry in before if state in set(entry.rows["site"])]
        after = [replace(e, forgotten=e.forgotten | {state}) if e in held else e for e in before]
        expected = [entry for entry in after if len(entry.rows)]
        if held and self.run(lambda store: store.forget(state=state), expected, death, retry):
            self.assert_gone(before)

    @rule(position=st.integers(0, 5), death=deaths, retry=st.booleans())
    def forget_shard(self, position, death, retry):
        if before := self.entries:
            position %= len(before)
            number = Store(self.location).status().shards[position].number
            expected = before[:position] + before[position + 1 :]
            if self.run(lambda store: store.forget(shard=number), expected, death, retry):
                self.assert_gone(before)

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


def _content(frame):
    from xxhash import xxh3_128_hexdigest

    return xxh3_128_hexdigest(frame[helpers.FEATURES].to_numpy().tobytes()) + "//"


CONTENTS = [_content(frame) for frame in TABLES]
TestMachine = Machine.TestCase
TestMachine.settings = settings(
    max_examples=12, stateful_step_count=16, suppress_health_check=list(HealthCheck)
)
