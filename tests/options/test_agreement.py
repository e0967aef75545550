"""Every interface takes the same options, with the same defaults, values and refusals."""

import inspect
import pickle
from dataclasses import fields

import numpy as np
import pytest
import typer

from lifestream import LIFE, DataError, InputError, NonparametricHMM, Store
from lifestream.cli.app import app
from lifestream.cli.declared import flags_of
from lifestream.core.settings import Settings
from lifestream.hmm.settings import Settings as HMMSettings
from lifestream.pipeline import options
from lifestream.pipeline.hmm.accessor import HiddenStates
from lifestream.pipeline.spelling import as_arguments, as_flag
from lifestream.service.config import Config, load
from lifestream.service.config_messages import as_keys, keys_of, table_of
from lifestream_storage.messages import Message, Option, worded


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    site = np.arange(1200) % 4 + 1
    return {"x": rng.normal(size=(1200, 4)) + np.outer(site, [3, 0, 0, 0]), "site": site}


@pytest.fixture
def store(tmp_path, table):
    store = Store(tmp_path / "store")
    store.ingest(table, state_column="site")
    return store


@pytest.mark.parametrize(
    ("kind", "callers", "commands", "config"),
    [
        (Settings, [LIFE], [], None),
        (HMMSettings, [NonparametricHMM], [], None),
        (options.HMMOptions, [HiddenStates.fit], ["hmm fit"], None),
        (options.ModelOptions, [], ["evaluate"], None),
        (options.FitOptions, [], ["run"], "fit"),
        (options.FitRequest, [Store.fit, Store.estimate], ["fit"], None),
        (options.IngestOptions, [Store.ingest], ["ingest", "run"], "ingest"),
        (options.ParseOptions, [Store.transform], ["transform", "summarize"], None),
        (options.Computing, [Store], ["fit", "run"], "compute"),
    ],
)
def test_each_interface_has_every_option(kind, callers, commands, config):
    defaults = {field.name: field.default for field in fields(kind)}
    for caller in callers:
        parameters = inspect.signature(caller).parameters
        assert {name: parameters[name].default for name in defaults} == defaults
    assert {flag.option for flag in flags_of(kind)} == defaults.keys()
    for path in commands:
        command = typer.main.get_command(app)
        for word in path.split():
            command = command.commands[word]
        assert {flag.key for flag in flags_of(kind)} <= {p.name for p in command.params}
    if config:
        assert defaults.keys() <= keys_of(table_of(Config, config)).keys()
        assert {name: getattr(table_of(Config, config)(), name) for name in defaults} == defaults


def test_one_choice_gives_one_model_through_every_interface(tmp_path, table, store, cli):
    chosen = {"n_components": np.int64(2), "shrinkage": 0.25, "priors": {1: 1, 2: 3, 3: 1, 4.0: 2}}
    expected = LIFE(**chosen).fit(table["x"], states=table["site"]).components_
    assert not np.allclose(LIFE(2).fit(table["x"], states=table["site"]).components_, expected)
    assert np.allclose(store.fit(**chosen).components, expected)

    declared = options.FitOptions(**chosen)
    assert cli("fit", store.location, *as_arguments(declared.keywords())).code == 0
    assert np.allclose(store.model(2).components, expected)

    (path := tmp_path / "c.toml").write_text(
        'store = "store"\ninbox.path = "in"\n[fit]\nn_components = 2\nshrinkage = 0.25\n'
        "priors = {1 = 1, 2 = 3, 3 = 1, 4 = 2}"
    )
    assert load(path).fit == declared
    assert load(path).given_fit.keys() == chosen.keys()


def test_numpy_numbers_are_stored_as_plain_ones(store):
    model = store.fit(window=np.int64(3), half_life=np.float32(2))
    assert (model.n_states, model.settings["window"], model.settings["half_life"]) == (3, 3, 2)


def test_a_refusal_names_the_option_as_its_caller_would(table, store, cli, tmp_path):
    with pytest.raises(DataError, match=r"^n_components= must be a whole number from 1, 'auto'"):
        LIFE(0).fit(table["x"], states=table["site"])
    with pytest.raises(InputError, match=r"^half_life= must be a number above 0, not 0\.$"):
        store.fit(half_life=0)
    assert (
        "--half-life must be a number above 0" in cli("fit", store.location, "--half-life", 0).err
    )
    with pytest.raises(InputError, match="no_state=True") as refused:
        Store(tmp_path / "new").ingest(table)
    assert "--" not in str(refused.value)


def test_a_message_is_worded_at_each_edge_and_leaves_users_text_alone():
    message = Message("'--rank' and 'rank=' changed. Pass ", Option("changed", "add"), ".")
    text = str(pickle.loads(pickle.dumps(InputError(message))))
    assert text == "'--rank' and 'rank=' changed. Pass changed='add'."
    assert worded(text, as_flag) == "'--rank' and 'rank=' changed. Pass --add."
    assert as_keys(text) == "'--rank' and 'rank=' changed. Pass ingest.changed = \"add\"."


@pytest.mark.parametrize(
    "arguments",
    [
        ["fit", "-k", 1, "-k", 2],
        ["fit", "--priors", "uniform", "--prior", "1=1"],
        ["fit", "--prior", "1=1", "--prior", "1=2"],
        ["forget", "--state", 1, "--state", 2],
        ["report", "-o", "a.html", "--output", "b.html"],
    ],
)
def test_an_option_that_takes_one_value_refuses_a_second(store, cli, arguments):
    before = store.status()
    ran = cli(arguments[0], store.location, *arguments[1:])
    assert ran.code == 2
    assert any(word in ran.err for word in ("takes one value", "but not both", "each state once"))
    assert store.status() == before


def test_evaluate_suggests_the_fit_that_it_scored(store, cli):
    store.fit(window=3, half_life=2, shrinkage=0.01)
    said = cli("evaluate", store.location).out
    command = next(line for line in said.splitlines() if "lifestream fit" in line)
    assert cli(*command.partition("lifestream ")[2].split()).code == 0
    first, second = (store.model(number).settings | {"n_components": 0} for number in (1, 2))
    assert first == second
