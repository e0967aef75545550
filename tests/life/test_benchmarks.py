"""The accuracy benchmarks run, and their baselines do what their authors say."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import check_grad

from benchmarks.accuracy import methods, tables, waterbirds
from benchmarks.accuracy import real as accuracy_real
from benchmarks.accuracy import unit_tests as accuracy_unit_tests
from benchmarks.accuracy.waterbirds_standin import compose
from benchmarks.scores import shortcuts
from lifestream import LIFE
from lifestream.datasets import make_planted, make_unit_test

pytestmark = pytest.mark.filterwarnings("ignore::lifestream.LifestreamWarning")


def first_figures(printed):
    """The first figure of each table row, by the row's name. Later tables win."""
    rows = [line.split(" | ") for line in printed.splitlines() if line.startswith("| ")]
    return {
        r[0][2:]: float(r[1].split()[0]) for r in rows if r[1][:1].isdigit() and "," not in r[1]
    }


def test_unit_tests(capsys):
    accuracy_unit_tests.main(["--quick"])
    error = first_figures(capsys.readouterr().out)
    assert error["LIFE"] < 0.02 < error["Literal algorithm"]


def test_real_data(capsys, tmp_path):
    """On drawn rows in its layout: one column holds the label, and one spreads with the state."""
    rng = np.random.default_rng(0)
    states, y = np.arange(4500) // 1500, rng.integers(2, size=4500)
    frame = pd.DataFrame(rng.normal(size=(4500, 12))).add_prefix("x")
    frame = frame.assign(x0=frame.x0 + 4 * y, x1=(frame.x1 + 1) * 4**states)
    frame.assign(donor=states).to_parquet(tmp_path / "pbmc.parquet")
    accuracy_real.main(["--quick", "--data", str(tmp_path)])
    figures = first_figures(capsys.readouterr().out)
    assert figures["LIFE"] < figures["Donor means erased"] < figures["Raw"]

    (tmp_path / "tables").mkdir()
    frame.assign(state=states, target=y.astype(str)).to_parquet(tmp_path / "tables/drawn.parquet")
    tables.main(["--quick", "--data", str(tmp_path), "--tables", "drawn"])
    for line in capsys.readouterr().out.splitlines():
        if line.startswith("| drawn"):
            columns, life = map(float, line.split(" | ")[1:3])
            assert life == columns > 90
            figures[line] = life
    assert sum(name.startswith("| drawn") for name in figures) == 2


@pytest.mark.parametrize(("script", "file"), [(accuracy_real, "pbmc"), (tables, "vowel")])
def test_missing_data_is_named(script, file, tmp_path):
    with pytest.raises(SystemExit, match=f"lacks .*{file}"):
        script.main(["--data", str(tmp_path)])


def test_waterbirds(capsys):
    waterbirds.main(["--quick"])
    printed = capsys.readouterr().out
    assert "not a result on Waterbirds" in printed
    assert first_figures(printed)["ERM"] > 80


def test_waterbirds_names_what_its_folder_lacks(tmp_path):
    with pytest.raises(SystemExit, match=r"no metadata\.csv"):
        waterbirds.main(["--data", str(tmp_path)])
    compose(tmp_path, rows=100, side=16)
    (tmp_path / "landbird" / "00003.jpg").unlink()
    with pytest.raises(SystemExit, match=r"00003\.jpg"):
        waterbirds.main(["--data", str(tmp_path)])


def test_colored_mnist_with_default_settings(shared_data):
    p = shortcuts.coloured(shared_data, 0, 0.1)
    life = LIFE().fit(p.X, p.y, states=p.states)
    predict = methods.logistic(p.X, p.y, life.transform)
    assert np.mean(predict(p.X_test) == p.y_test) > 0.63  # one seed; 0.59 without denoising


@pytest.mark.parametrize("objective", [methods.irm_objective, methods.dro_objective])
def test_gradients(objective):
    rng = np.random.default_rng(0)
    parts, start = list(rng.normal(size=(3, 50, 4))), rng.normal(size=4)
    value, gradient = (lambda w, i=i: objective(w, parts, 2.0)[i] for i in (0, 1))
    assert check_grad(value, gradient, start) < 1e-5


@pytest.mark.parametrize(
    ("find", "example", "n_states"), [(methods.isr_mean, "3s", 6), (methods.isr_cov, "3s'", 4)]
)
def test_isr_solves_the_problems_it_was_made_for(find, example, n_states):
    p = make_unit_test(example, n_states, 3000, seed=0)
    with_isr, without = (
        np.mean(methods.logistic(p.X, p.y, features)(p.X_test) != p.y_test)
        for features in (find(p.X, p.y, p.states, 5), np.asarray)
    )
    assert with_isr < 0.03 < without


def test_stationary_subspace_analysis_finds_planted_features():
    p = make_planted(3, 3, seed=0)
    found, stable = methods.stationary_subspace(p.X, p.states, 3)(p.X), p.oracle(p.X)
    residual = stable - found @ np.linalg.lstsq(found, stable)[0]
    assert residual.var() < 0.01 * stable.var()
