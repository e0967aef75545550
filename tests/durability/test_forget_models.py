"""`forget` leaves no model that could give the rows back."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from lifestream import InputError, Store
from tests.durability import helpers
from tests.durability.helpers import killed_after, saved, table, traces


def numbers(store):
    return [version.number for version in store.models()]


@pytest.mark.parametrize("keep_rows", [True, False])
def test_no_mean_that_included_a_row_stays_on_the_disk(tmp_path, keep_rows):
    store, others = Store(tmp_path / "store", workers=1), table(1, "abc", 90)
    store.ingest(others, state_column="site", keep_rows=keep_rows)
    before = store.fit(1)
    store.ingest(row := table(2, "a", 1), keep_rows=keep_rows)
    after = store.fit(1, shrinkage=0, priors="rows")
    store.check()
    np.testing.assert_allclose(91 * after.mean - 90 * before.mean, row[helpers.FEATURES].iloc[0])
    store.ingest(table(3, "ab"), keep_rows=keep_rows)  # never checked, so not to be learned

    result = store.forget(shard=2)

    assert (result.deleted_models, result.model, numbers(store)) == ((2,), 3, [1, 3])
    assert not traces(store.location, after.mean)
    refitted = store.model()
    assert (refitted.settings, refitted.stale) == (after.settings, ())
    np.testing.assert_allclose(refitted.eigenvalues, helpers.eigenvalues_of(others))
    assert store.status().states["a"].unchecked == 30
    assert (store.rollback().number, store.verify().ok) == (1, True)


def test_a_model_that_never_saw_the_rows_stays_current(store):
    store.fit(2)
    store.fit(1, states=["a", "b"])
    result = store.forget(state="c")
    assert (result.deleted_models, result.model, store.model().number) == ((1,), None, 2)
    with pytest.raises(InputError, match="No model was current before"):
        store.rollback()


@pytest.mark.parametrize(
    ("options", "left"),
    [({"states": ["a", "b", "c"]}, ("a", "b")), ({"window": 3, "half_life": 2}, ("a", "b", "d"))],
)
def test_the_refit_keeps_the_choice_of_states(store, options, left):
    store.fit(1, **options)
    store.forget(state="c")
    assert store.model().states == left


@pytest.mark.parametrize(("state", "deleted"), [("c", (1, 2)), ("d", (2,)), ("e", ())])
def test_a_refit_that_kept_such_a_models_mean_as_its_origin_goes_too(store, state, deleted):
    store.ingest(table(5, "e"))
    first, second = (store.fit(1, states=list(states)) for states in ("abc", "abd"))
    np.testing.assert_array_equal(second.mean, first.mean)
    assert store.forget(state=state).deleted_models == deleted
    assert bool(traces(store.location, first.mean)) == (1 not in deleted)


def test_rows_go_even_if_no_refit_is_possible(store):
    store.fit(1, states=["a", "c"])
    result = store.forget(state="c")
    assert (result.rows, result.model, numbers(store)) == (90, None, [])
    assert "at least two" in result.notes[0]


def test_a_model_of_an_earlier_version_of_the_rows_goes_too(store, tmp_path):
    store.fit(1)
    store.ingest(saved(tmp_path, "others", table(7, "ad")), changed="replace")
    assert store.forget(state="d").deleted_models == (1,)


def test_a_prefilter_that_was_found_from_the_rows_goes_too(tmp_path):
    X, states = np.random.default_rng(0).normal(size=(30, 4100)), np.resize(list("abc"), 30)
    store = Store(tmp_path / "store")
    store.ingest({"x": X, "site": states}, state_column="site")
    store.fit(2, rank=4)
    store.fit(2, rank=4, states=["a", "b"])
    prefilter = store.model()._model.prefilter
    assert store.forget(state="c").deleted_models == (1, 2)
    assert not traces(store.location, prefilter[0])
    assert store.verify().ok


def test_hidden_state_models_go_too(tagged):
    gone = tagged.forget(state="regime-0")
    assert (gone.deleted_hidden_models, tagged.status().hidden_models) == (("p",), ())
    assert not [
        *Path(tagged.location).glob("data/hmm/*"),
        *Path(tagged.location).glob("data/triples/*"),
    ]


@pytest.mark.parametrize("what", [{"state": "odd"}, {"shard": 4}])
def test_findings_on_the_rows_lose_their_figures_on_columns(store, what):
    def shown(shift):
        return any(repr(shift).encode() in f.read_bytes() for f in helpers.files_of(store.location))

    store.fit(1)
    store.ingest(table(8, ["odd"]).assign(p=lambda t: t["p"] + 50), table(9, "a").assign(q=7.0))
    found = store.check().states
    assert shown(found["odd"].changes["p"].shift)
    before = store.history()

    store.forget(**what)

    assert not shown(found["odd"].changes["p"].shift)
    assert store.check().states["a"].changes == found["a"].changes != {}
    assert store.history()["score"].equals(before["score"])
    assert store.verify().ok


def test_a_killed_forget_is_finished_with_its_refit(store, tmp_path):
    mean = store.fit(1).mean
    for operations in range(1, 200, 7):
        copy = Store(shutil.copytree(store.location, tmp_path / str(operations)), workers=1)
        with killed_after(operations) as died:
            Store(copy.location, workers=1).forget(shard=2)
        if numbers(copy) != [2]:
            copy.forget(shard=2)
        assert (copy.model().rows, traces(copy.location, mean)) == (150, [])
        if not died:
            break
    assert operations > 20


def test_models_delete(cli, store):
    means = [
        store.fit(k, states=["a", other]).mean for k, other in zip((1, 2, 1), "bcd", strict=True)
    ]
    store.promote(1)
    store.check()
    store.promote(3)
    assert "is current" in cli("models", "delete", store.location, 1, 3).err
    assert "no model 9" in cli("models", "delete", store.location, 9).err
    assert cli("models", "delete", store.location, 1, 2).code == 0
    assert (numbers(store), traces(store.location, means[:2])) == ([3], [])
    assert not list(Path(store.location).glob("data/calibrations/*"))
    assert store.check().model == 3
    assert set(store.history()["model"].values) == {1, 3}

    store.forget(state="d", keep_models=True)
    store.delete_models(3)  # it is current, but stale
    assert (numbers(store), store.fit(1).number) == ([], 4)
