import re
from pathlib import Path

import pytest

from lifestream.service.config import Config, load
from lifestream.service.config_messages import keys_of, table_of
from lifestream_storage.errors import InputError
from tests.service.plant import SECRET


def test_paths_start_from_the_file_and_times_have_units(plant, tmp_path, monkeypatch):
    plant.configure(
        'schedule.every = "1.5h"',
        "inbox.silent_after = 90",
        'metrics.textfile = "../out.prom"',
        'ingest.roles_from = "meta/{name}.csv"',
        'compute.scheduler = "tls://dask:8786"',
        'compute.tls = {ca_file = "ca.pem", cert = "c.pem", key = "k.pem"}',
    )
    plant.path.write_text(plant.path.read_text(), "utf-8-sig", newline="\r\n")
    monkeypatch.chdir(plant.inbox)
    config = load("../lifestream.toml")
    assert (config.store, config.inbox.path) == (str(tmp_path / "store"), str(plant.inbox))
    assert config.metrics.textfile == str(tmp_path.parent / "out.prom")
    assert config.ingest.roles_from == str(tmp_path / "meta/{name}.csv")
    assert config.compute.tls.key.resolve() == tmp_path / "k.pem"
    assert (config.schedule.every, config.inbox.silent_after) == (5400, 90)
    assert config.metrics.host == "127.0.0.1"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('refit.polcy = "always"', "refit.polcy: unknown key; did you mean policy?"),
        ("shedule.every = 3", "shedule: unknown key; did you mean schedule?"),
        ('refit.policy = "often"', "refit.policy: should be 'never', 'advised' or 'always'"),
        ('refit = "always"', "refit: should be a table, not 'always'"),
        ("fit.rank = true", "fit.rank: should be a valid integer, not True"),
        ("fit.shrinkage = 2", "fit: shrinkage must be a number from 0 to 1"),
        ("fit.half_life = 0", "fit: half_life must be a number above 0"),
        ("fit.half_life = nan", "fit: half_life must be a number above 0"),
        ("ingest.target = 3", "ingest.target: should be a valid string, not 3"),
        ('schedule.every = "weekly"', "schedule.every: should be a time such as"),
        ("schedule.every = 0", "schedule.every: should be greater than or equal to 1"),
        ('schedule = {every = 5, cron = "* * * * *"}', "not both"),
        ('schedule = {cron = "* * * * *", timezone = "Mars"}', "'Mars' is not a time zone"),
        ('compute.memory = "lots"', "'lots'"),
        ("compute.slurm.cores = 2", "compute.slurm.memory: missing"),
        ("hidden.level = 0.9", "hidden: The level must be"),
        ('metrics.host = "::1"', "metrics: give a port"),
        ('webhook.url_env = "UNSET_HOOK"', "UNSET_HOOK is not set"),
        ("store = 1", "is not TOML"),
    ],
)
def test_a_fault_is_named(plant, line, message):
    plant.configure(line)
    with pytest.raises(InputError, match=re.escape(message)):
        load(plant.path)


def test_all_faults_are_named_at_once(plant):
    plant.path.write_text("inbox.colour = 1\nlogs.format = 'xml'")
    with pytest.raises(InputError) as caught:
        load(plant.path)
    keys = {line.split(":")[0].strip() for line in str(caught.value).splitlines()[1:]}
    assert keys == {"store", "inbox.path", "inbox.colour", "logs.format"}


@pytest.mark.parametrize(
    "text",
    [
        f'webhook.url = "example.invalid/{SECRET}"',
        f'webhook.url = ["https://example.invalid/{SECRET}"]',
        f'webhook.url_env = "https://example.invalid/{SECRET}"',
        f'webhook = "https://example.invalid/{SECRET}"',
        f'metrics.textfile = "s3://id:{SECRET}@bucket/key"',
    ],
)
def test_no_message_repeats_a_secret(plant, text):
    plant.configure(text)
    with pytest.raises(InputError) as caught:
        load(plant.path)
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize(("store", "inbox"), [("in/store", "in"), (".", "in"), ("a", "a/")])
def test_the_store_and_the_inbox_stay_apart(plant, store, inbox):
    plant.path.write_text(f'store = "{store}"\ninbox.path = "{inbox}"')
    with pytest.raises(InputError, match="inside one another"):
        load(plant.path)


def test_the_reference_lists_every_key_under_its_table():
    page = (Path(__file__).parents[2] / "docs" / "config.md").read_text()
    sections = {part.partition("\n")[0]: part for part in page.split("\n## ")}

    def visit(model, path):
        for key in keys_of(model):
            if table := table_of(model, key):
                visit(table, [*path, key])
            else:
                assert f"`{key}`" in sections[f"`[{'.'.join(path)}]`" if path else "Top level"]

    visit(Config, [])
