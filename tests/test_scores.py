"""The benchmark of scores, on a small table of its own."""

import json
from importlib import import_module

import numpy as np
import pandas as pd
import pytest

from benchmarks.scores.__main__ import JOBS, main


@pytest.fixture
def run(tmp_path, capsys):
    def scores(noise, *options):
        rng = np.random.default_rng(0)
        x = rng.normal(size=600)
        table = {"state": np.arange(600) % 6, "target": x + noise * rng.normal(size=600), "x": x}
        (tmp_path / "data/tables").mkdir(parents=True, exist_ok=True)
        pd.DataFrame(table).to_parquet(tmp_path / "data/tables/vowel.parquet")
        places = [f"--{name}={tmp_path / name}" for name in ("data", "cache", "saved")]
        main(["predict", *places, *options, "--cases", "vowel", "--methods", "plain", "lifestream"])
        return capsys.readouterr().out

    return scores


@pytest.mark.parametrize("name", JOBS)
def test_each_job_has_cases_and_scores_lifestream(name):
    job = import_module(f"benchmarks.scores.{name}")
    assert job.CASES
    assert callable(job.METHODS["lifestream"])


def test_it_shows_the_change_from_the_saved_run(run, tmp_path):
    assert "(" not in run(1, "--save")
    saved = json.loads((tmp_path / "saved").read_text())["predict"]["score"]["vowel"]
    assert saved == pytest.approx({"plain": 50, "lifestream": 50}, abs=6)
    assert run(2).split("\n\n")[0].count("(-") == 2


def test_it_measures_again_only_when_the_data_change(run, tmp_path):
    run(1)
    for file in (tmp_path / "cache").iterdir():
        file.write_text('{"score": 12.5}')
    assert "| vowel | 12.5 | 12.5 |" in run(1)
    assert "12.5" not in run(2)
