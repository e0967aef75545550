"""Unattended refits: what they learn, what their features mean, and what the gate refuses."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from lifestream import InputError, Store
from lifestream.life.turning import turned_onto
from lifestream.monitor.results import ColumnChange, Part, Performance, StateCheck
from lifestream.pipeline.checks import gate
from lifestream.service import findings, outbox
from tests.monitor.worlds import draw, fitted
from tests.service.plant import Plant, site


@pytest.fixture
def plant(tmp_path):
    return Plant(tmp_path).fitted()


def kinds(plant):
    events = []
    findings.collect(plant.repository, plant.config)
    outbox.deliver(plant.repository, plant.config, events.append)
    return [event["kind"] for event in events]


@pytest.mark.parametrize("whiten", [False, True])
def test_a_model_is_turned_onto_an_earlier_ones_coordinates(whiten):
    earlier, later = (fitted(seed, whiten=whiten)._model for seed in (0, 1))
    X = draw(np.random.default_rng(2))
    before, turned = earlier.projection()(X), turned_onto(later, earlier)
    assert np.std(turned.projection()(X) - before) < 0.1 * before.std()
    assert turned.turn @ turned.turn.T == pytest.approx(np.eye(3))
    assert turned_onto(later, earlier, steady=True).projection()(X) == pytest.approx(before)
    if whiten:
        assert np.std(later.projection()(X) - before) > 0.5 * before.std()


def test_a_steady_model_leaves_a_subspace_that_has_proved_dependent():
    later = fitted(1)._model
    earlier = replace(later, eigenvectors=later.eigenvectors[:, ::-1])
    steady = turned_onto(later, earlier, steady=True)
    assert np.array_equal(steady.eigenvectors, later.eigenvectors)


def test_a_refit_keeps_its_features_and_learns_only_harmless_rows(plant):
    rows = site("probe")[["x", "y", "z"]]
    before = np.asarray(plant.store.model().transform(rows))
    plant.add(site("e", 2), site("stuck").assign(z=0.5), site("novel", 60))
    assert plant.store.refit().model is None
    assert plant.store.check().states["stuck"].columns == {"z": 1}
    model = plant.store.refit().model
    assert sorted(model.states) == list("abcde")
    assert np.asarray(model.transform(rows)) == pytest.approx(before)
    assert kinds(plant)[-1] == "refit_promoted"


def test_accepting_one_state_learns_no_others_unchecked_rows(plant):
    plant.add(site("bad", x=3))
    plant.store.check()
    plant.add(site("unseen", x=3))
    assert sorted(plant.store.fit(2, accept=["bad"]).states) == ["a", "b", "bad", "c", "d"]


def test_a_refit_that_would_miss_a_known_fault_is_refused(plant):
    plant.add(site("fault", x=1), *(site(f"like it {i}", x=i - 1.5) for i in range(4)))
    plant.store.check()
    with pytest.raises(InputError, match="no alarm to dismiss for 'a'"):
        plant.store.dismiss("a")
    assert plant.store.dismiss([f"like it {i}" for i in range(4)])["like it 0"] == 400
    refit = plant.store.refit()
    assert (refit.model, len(plant.store.models())) == (None, 1)
    assert "It would miss the drift in 'fault'" in refit.reasons[-1]
    assert kinds(plant) == ["drift", "refit_refused"]


def test_a_marginal_score_does_not_excuse_a_broken_column_or_predictor():
    marginal = StateCheck("drift", 100, "", mean=Part(1.2, 0.5, 0.5))
    assert not gate._is_clear(replace(marginal, changes={"x": ColumnChange("moved")}))
    assert gate._is_clear(replace(marginal, changes={"x": ColumnChange("stuck")}))
    assert gate._is_clear(
        replace(marginal, performance=Performance("roc_auc", 0.5, False, 0.9, 0.8))
    )


def test_the_fixed_reference_catches_what_refits_have_grown_used_to(plant):
    plant.add(*(site(f"step {i}", x=0.6 + i / 100) for i in range(6)))
    plant.store.check(floor=1)
    assert plant.store.refit().model.number == 2
    plant.add(site("next", x=0.7))
    found = plant.store.check().states["next"]
    assert (found.verdict, found.reference) == ("drift", 1)


def labelled(rng, effect=2.0, rows=300):
    y = rng.integers(2, size=rows)
    X = rng.standard_normal((rows, 3)) + np.outer(effect * (y - 0.5), [1, 0, 0])
    return pd.DataFrame(X, columns=list("xyz")).assign(label=y)


def test_a_predictor_that_fails_is_a_drift_and_spoils_no_refit(tmp_path):
    store, rng = Store(tmp_path / "store"), np.random.default_rng(0)
    for name in "abcde":
        store.ingest(labelled(rng), state=name, target="label")
    store.fit(conditional=False)  # so that only the predictor sees the labels
    store.ingest(labelled(rng), state="fine")
    store.ingest(labelled(rng).drop(columns="label"), state="unlabelled")
    for name in "uvwxyz":
        store.ingest(labelled(rng).assign(label=lambda t: (t.y > 0).astype(int)), state=name)
    found = store.check().states
    assert found["fine"].harmless
    assert found["u"].explanation.startswith("The predictor's accuracy fell to 0.")
    # The best accuracy at a distance of 2σ is Φ(1).
    assert found["unlabelled"].performance.score == pytest.approx(0.841, abs=0.04)
    assert found["unlabelled"].performance.estimated
    store.dismiss(list("uv"))
    store.ingest(
        labelled(rng, rows=9000).assign(label=lambda t: (t.y > 0).astype(int)), state="big"
    )
    store.check()
    store.dismiss("big")
    assert store.refit().reasons[0].startswith("Its predictor scores")


def test_rows_dropped_for_gaps_are_counted_and_can_be_a_drift(plant):
    for name, lost in ("outage", 397), ("few", 4):
        table = site(name)
        table.loc[: lost - 1, "y"] = np.nan
        plant.store.ingest(table, drop_nonfinite=True)
    found = plant.store.check().states
    assert (found["few"].harmless, found["few"].dropped) == (True, 4)
    assert (found["outage"].verdict, found["outage"].columns) == ("drift", {"y": 1})
    table = pd.concat([site("p"), site("q").assign(y=np.nan)[1:], site("r")])
    plant.store.ingest(table, drop_nonfinite=True)
    assert kinds(plant) == ["drift", "gaps"]
