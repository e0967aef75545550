import pytest

from lifestream.pipeline.records.tables import MODELS
from lifestream.service import policy
from tests.service.plant import site

ALWAYS = 'refit.policy = "always"'


def follow(plant):
    """Check, and give the model that the policy then fits, if any."""
    found = plant.store.check(new_only=True) if plant.catalogue[MODELS] else None
    if (arguments := policy.first_fit(plant.catalogue, plant.config)) is not None:
        model = plant.store.fit(**arguments)
        policy.mark_provisional(plant.repository, plant.config, model.number)
        return model
    if policy.wants_refit(plant.catalogue, plant.config, found):
        return plant.store.refit(plant.config.given_fit).model
    return None


@pytest.mark.parametrize(("name", "last"), [("never", 8), ("always", 10)])
def test_by_default_the_first_model_grows_until_it_can_judge(plant, name, last):
    plant.configure(f'refit.policy = "{name}"')
    for number, offset in enumerate([-2, 2, 0, 1, -1, 1.5, -1.5, 0.5, -0.5, 0.2]):
        plant.add(site(f"s{number}", offset))
        follow(plant)
    assert plant.store.model().n_states == last


def test_the_first_fit_of_a_stream_waits_for_eight_periods(plant):
    plant.add(*(site(f"2025-01-0{day}") for day in range(1, 8)))
    assert follow(plant) is None
    plant.add(site("2025-01-08"))
    assert follow(plant).n_states == 8


def test_a_model_that_was_fitted_by_hand_is_not_provisional(plant):
    plant.add(site("a", -2), site("b"))
    follow(plant)
    plant.store.fit(1)
    plant.add(site("c", 2))
    assert follow(plant) is None


def test_the_first_fit_waits_for_enough_states_whatever_the_policy(plant):
    plant.configure("refit.min_states = 3", "fit.n_components = 2")
    plant.add(site("a", -2), site("b"))
    assert follow(plant) is None
    plant.add(site("c", 2))
    assert follow(plant).states == ("a", "b", "c")


@pytest.mark.parametrize(("name", "refits"), [("never", 0), ("advised", 0), ("always", 1)])
def test_a_state_that_changes_nothing(plant, name, refits):
    plant.fitted().configure(f'refit.policy = "{name}"')
    plant.add(site("e", 2))
    follow(plant)
    assert follow(plant) is None
    assert len(plant.store.models()) == 1 + refits


def test_advice_is_followed(plant):
    """The stable feature is x - z, which states that differ only slightly do not reveal."""
    plant.configure('refit.policy = "advised"')
    plant.add(*(site(name, 0.1 * i, x=0.1 * i) for i, name in enumerate("abcd")))
    plant.store.fit(2)
    plant.add(*(site(name, shift, rows=4000, x=shift) for name, shift in [("e", 3), ("f", -3)]))
    found = plant.store.check(floor=100)
    assert found.refit_advised
    assert policy.wants_refit(plant.catalogue, plant.config, found)


def test_a_refit_learns_neither_drift_nor_rows_too_few_to_judge(plant):
    plant.fitted().configure(ALWAYS)
    plant.add(site("bad", x=3), site("tiny", rows=8, x=30))
    assert follow(plant) is None
    plant.add(site("e", 2))
    assert sorted(follow(plant).states) == list("abcde")
    assert follow(plant) is None


def test_a_refit_keeps_the_models_settings_but_for_the_configs(plant):
    plant.fitted(shrinkage=0.1).configure(ALWAYS, "fit.window = 4", "fit.half_life = 2")
    plant.add(site("e", -3))
    model = follow(plant)
    assert (model.k, sorted(model.states)) == (2, list("bcde"))
    assert (model.settings["shrinkage"], model.settings["half_life"]) == (0.1, 2)
    assert follow(plant) is None


def test_a_rollback_is_not_undone(plant):
    plant.fitted().configure(ALWAYS)
    plant.add(site("e", 2))
    assert follow(plant).number == 2
    plant.store.rollback()
    assert follow(plant) is None


def test_a_dismissal_lets_the_next_pass_refit_without_new_rows(plant):
    plant.fitted().configure(ALWAYS)
    plant.add(site("e", 2, rows=8000, x=0.1))
    assert plant.store.check(floor=0).drifted == ("e",)
    policy.mark_done(plant.repository, policy.situation(plant.catalogue, plant.config))
    plant.store.dismiss("e")
    assert policy.is_due(plant.catalogue, plant.config)
    assert "e" in follow(plant).states


def test_work_is_due_after_any_change_to_rows_model_or_settings(plant):
    assert not policy.is_due(plant.catalogue, plant.config)
    for change in (plant.fitted, lambda: plant.store.fit(1), lambda: plant.configure(ALWAYS)):
        change()
        assert policy.is_due(plant.catalogue, plant.config)
        policy.mark_done(plant.repository, policy.situation(plant.catalogue, plant.config))
        assert not policy.is_due(plant.catalogue, plant.config)
