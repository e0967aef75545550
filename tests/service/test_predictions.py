"""Predictions for the inbox's files."""

import numpy as np
import pandas as pd
import pytest

from lifestream import InputError
from lifestream.service import inbox, predictions
from tests.service.plant import LEARNING, site


def labelled(name, offset=0.0):
    rows = site(name, offset)
    return rows.assign(t=2 * rows.x)


def test_each_file_is_predicted_once_and_early_ones_wait_for_a_model(plant):
    plant.configure('ingest.target = "t"', 'predictions.path = "out"')
    out, config = plant.path.with_name("out"), plant.config

    def one_pass():
        with config.compute.opened(config.store) as context:
            if ready := inbox.scan(config.inbox, plant.catalogue).ready:
                inbox.take(context, config, ready)
            assert predictions.write(context, config) == []

    plant.drop("old.parquet", pd.concat([labelled(*item) for item in LEARNING.items()]))
    one_pass()
    assert not out.exists()
    plant.store.fit()
    plant.drop("day/new.parquet", (new := labelled("e", 2)).drop(columns="t"))
    plant.drop("bad.parquet", new[["site", "z"]])
    one_pass()
    assert sorted(path.name for path in out.rglob("*.parquet")) == [
        "new.parquet.parquet",
        "old.parquet.parquet",
    ]
    found = pd.read_parquet(out / "day/new.parquet.parquet")
    assert np.abs(found.predicted_t - new.t).max() < 0.05
    assert predictions.due(plant.catalogue, config) == []


def test_late_labels_count_in_the_next_pass_and_get_no_predictions(plant):
    keys = 'ingest.target = "t"', 'ingest.key_column = "id"', 'fit.heads = "linear"'
    plant.configure(*keys, 'predictions.path = "out"')
    config, rows = plant.config, pd.concat([labelled(*item) for item in LEARNING.items()])
    new = labelled("e").assign(id=range(-400, 0), t=lambda rows: rows.t + 1)

    def one_pass(**files):
        for name, table in files.items():
            plant.drop(f"{name}.parquet", table)
        with config.compute.opened(config.store) as context:
            inbox.take(context, config, inbox.scan(config.inbox, plant.catalogue).ready)
            assert predictions.write(context, config) == []

    one_pass(old=rows.assign(id=range(len(rows))), first=new[:200].drop(columns="t"))
    plant.store.fit(heads="linear")
    one_pass(labels=new[:200][["id", "t"]], second=new[200:].drop(columns="t"))
    out = pd.read_parquet(plant.path.with_name("out") / "second.parquet.parquet")
    assert set(out.lifestream_labels) == {200}
    assert np.abs(out.predicted_t - new.t[200:].to_numpy()).mean() < 0.2


def test_predictions_cannot_be_written_into_the_inbox(plant):
    plant.configure('predictions.path = "inbox/out"')
    with pytest.raises(InputError, match="outside the store and the inbox"):
        _ = plant.config
