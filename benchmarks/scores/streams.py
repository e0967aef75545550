"""Following a stream whose labels come a day late.

From day 56, each day of elec is predicted with the labels of earlier days only. "elec, shuffled"
has 200 days of its rows in random order, and so does not change. The figure is the accuracy.
"""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lifestream import Store
from lifestream.service import inbox, policy, predictions
from lifestream.service.config import load

CASES = ["elec", "elec, shuffled"]
DAY, FIRST = 48, 56
CONFIG = """
store = "store"
inbox = { path = "inbox", settle = 0 }
ingest = { state_column = "day", target = "class", key_column = "id" }
predictions.path = "out"
"""


def days_of(folder, name):
    rows = pd.read_parquet(folder / "series" / "elec.parquet")
    dates = rows.pop("time").dt.strftime("%Y-%m-%d")
    if name.endswith("shuffled"):
        rows = rows.sample(200 * DAY, random_state=0, ignore_index=True)
    rows = rows.assign(day=dates, id=rows.index.astype(str))
    return [day for _, day in rows.groupby("day")]


def split(rows):
    return rows.drop(columns=["day", "id", "class"]), rows["class"]


def served(folder, name):
    """The steps of `serve`'s passes on its default policy, without Prefect around them."""
    days, right = days_of(folder, name), {"accuracy": [], "accuracy without the late labels": []}
    with tempfile.TemporaryDirectory() as work:
        (work := Path(work)).joinpath("inbox").mkdir()
        (work / "lifestream.toml").write_text(CONFIG)
        config, store = load(work / "lifestream.toml"), Store(work / "store")
        with config.compute.opened(config.store) as context:

            def take(**files):
                for stem, rows in files.items():
                    rows.to_parquet(work / "inbox" / f"{stem}.parquet", index=False)
                catalogue = context.repository.read(may_be_new=True)
                inbox.take(context, config, inbox.scan(config.inbox, catalogue).ready)

            take(first=pd.concat(days[:FIRST]))
            store.fit(**policy.first_fit(context.repository.read(), config))
            pd.concat(days[FIRST:]).to_parquet(work / "all.parquet", index=False)
            store.predict(work / "all.parquet", to=work / "frozen.parquet", no_state=True)
            frozen = pd.read_parquet(work / "frozen.parquet")["predicted_class"].to_numpy()
            late = {}
            for number, day in enumerate(days[FIRST:]):
                take(**late, **{f"rows{number}": day.drop(columns="class")})
                store.check()
                predictions.write(context, config)
                out = pd.read_parquet(work / "out" / f"rows{number}.parquet.parquet")
                for figure, predicted in zip(
                    right, (out["predicted_class"], frozen[number * DAY :][:DAY]), strict=True
                ):
                    right[figure].append(np.mean(predicted == day["class"].to_numpy()))
                for file in (work / "inbox").iterdir():
                    file.unlink()
                late = {f"labels{number}": day[["id", "class"]]}
    return {figure: 100 * np.mean(values) for figure, values in right.items()}


def sliding(folder, name):
    """Logistic regression on the last seven days."""
    days, right = days_of(folder, name), []
    for number in range(FIRST, len(days)):
        model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000))
        model.fit(*split(pd.concat(days[number - 7 : number])))
        right.append(model.score(*split(days[number])))
    return {"accuracy": 100 * np.mean(right)}


def online(folder, name):
    """river's logistic regression on its running standardisation, with its defaults."""
    from river import linear_model, preprocessing

    model, right = preprocessing.StandardScaler() | linear_model.LogisticRegression(), []
    for number, (X, y) in enumerate(map(split, days_of(folder, name))):
        pairs = list(zip(X.to_dict("records"), y == 1, strict=True))
        if number >= FIRST:
            right += [model.predict_one(row) == label for row, label in pairs]
        for row, label in pairs:
            model.learn_one(row, label)
    return {"accuracy": 100 * np.mean(right)}


METHODS = {"sliding logistic": sliding, "river": online, "lifestream": served}
