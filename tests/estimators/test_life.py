import pickle
import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pytest
import sklearn
import xarray as xr
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from lifestream import LIFE, DataError, LifestreamWarning
from tests.planted import frame, mixed_rows

pytestmark = pytest.mark.filterwarnings("ignore::lifestream.LifestreamWarning")


class WithStates(LIFE):
    """scikit-learn's checks pass no states, so rows alternate between two."""

    def fit(self, X, y=None):
        return super().fit(X, y, states=_alternating(X))

    def partial_fit(self, X, y=None):
        return super().partial_fit(X, y, states=_alternating(X))


def _alternating(X):
    return np.arange(X.shape[0] if hasattr(X, "shape") else len(np.asarray(X))) % 2


@parametrize_with_checks([WithStates(), WithStates(conditional=True), WithStates(output="columns")])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_in_a_pipeline_under_group_k_fold_it_drops_a_shortcut():
    rng = np.random.default_rng(0)
    states, y = np.repeat(np.arange(4), 800), rng.choice([-1, 1], 3200)
    strength = np.array([3, 2, 4, -3])[states]
    X = np.column_stack([1.5 * y, strength * y, np.zeros(3200)]) + rng.normal(size=(3200, 3))

    def worst(*steps, **params):
        pipeline = make_pipeline(*steps, LogisticRegression())
        with sklearn.config_context(enable_metadata_routing=True):
            scores = cross_validate(
                pipeline, X, y, cv=GroupKFold(4), params={"groups": states, **params}
            )
        return scores["test_score"].min()

    assert worst(LIFE(conditional=True), states=states) > 0.9
    assert worst() < 0.2


def test_partial_fit_by_state_equals_one_fit():
    X, states, _ = mixed_rows(0)
    life = LIFE()
    for name in np.unique(states):
        life.partial_fit(X[states == name], states=states[states == name])
    assert_allclose(life.transform(X), LIFE().fit_transform(X, states=states), atol=1e-8)
    assert_allclose(pickle.loads(pickle.dumps(life)).transform(X), life.transform(X))


def test_frames_keep_their_names_and_index():
    X, states, _ = mixed_rows(0)
    table = frame(X).set_axis(np.arange(len(X)) + 10)
    life = LIFE(2).set_output(transform="pandas").fit(table, states=states)
    out = life.transform(table)
    assert (list(out.columns), out.index[0]) == (["life0", "life1"], 10)
    assert_allclose(out, (X - life.mean_) @ life.components_.T)
    with pytest.raises(ValueError, match="feature names"):
        life.transform(table.iloc[:, ::-1])
    assert list(life.set_params(output="columns").transform(table).columns) == list(table.columns)


def test_dask_arrays_are_read_once_in_blocks_and_transformed_lazily():
    X, states, _ = mixed_rows(0)
    read = []
    lazy = da.from_array(X, chunks=(250, -1)).map_blocks(
        lambda b: read.append(len(b)) or b, meta=X[:0]
    )
    life, eager = LIFE().fit(lazy, states=da.from_array(states)), LIFE().fit(X, states=states)
    assert (sum(read), max(read)) == (len(X), 250)
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("it computed")):
        out = life.transform(lazy)
    assert_allclose(out.compute(), eager.transform(X), atol=1e-8)


def test_a_data_array_on_disk_stays_lazy_and_keeps_its_coordinates(tmp_path):
    X, states, _ = mixed_rows(0)
    array = xr.DataArray(X, dims=("row", "band"), coords={"site": ("row", states.astype(object))})
    array.to_dataset(name="x").to_zarr(tmp_path / "x.zarr", consolidated=False)
    opened = xr.open_zarr(tmp_path / "x.zarr", consolidated=False, chunks=None)["x"]
    out = LIFE().fit(opened, states=opened.site).transform(opened)
    assert (out.dims, out.chunks is not None) == (("row", "component"), True)
    assert list(out.site) == list(states)
    assert_allclose(out, LIFE().fit_transform(X, states=states), atol=1e-8)


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({}, {"states": None}, "state of each row"),
        ({}, {"states": ["a"] * 1200}, "at least two"),
        ({}, {"states": [0, 1]}, "1200 rows, but states has 2"),
        ({}, {"states": ["a", None] * 600}, "missing .* row 1"),
        ({"conditional": True}, {}, "requires y"),
        ({"n_components": 7}, {}, "only 6"),
        ({"n_components": 0}, {}, "whole number"),
        ({"shrinkage": 2}, {}, "from 0 to 1"),
        ({"priors": {"s0": 1}}, {}, "No prior .* 's1'"),
    ],
)
def test_bad_calls_say_what_is_wrong(options, change, message):
    X, states, _ = mixed_rows(0)
    with pytest.raises(DataError, match=message):
        LIFE(**options).fit(X, **({"states": states} | change))


@pytest.mark.parametrize("output", ["features", "columns"])
def test_a_model_that_drops_nothing_fills_gaps_and_refuses_infinity_in_any_column(output):
    X = np.random.default_rng(0).normal(3, [1, 0, 5, 2], size=(400, 4))
    life = LIFE("all", output=output).fit(X, states=np.arange(400) % 2)
    new = X[:3].copy()
    new[1, 2] = np.nan
    filled = np.where(np.isnan(new), X.mean(axis=0), new)
    expected = ((filled - X.mean(axis=0))[:, [0, 2, 3]]) / X.std(axis=0)[[0, 2, 3]]
    expected = expected if output == "features" else filled
    np.testing.assert_allclose(life.transform(new), expected, atol=1e-12)
    new[2, 3] = np.inf
    with pytest.raises(ValueError, match="infinity in row 2, column 3"):
        life.transform(new)


def test_an_infinity_is_located():
    X, states, _ = mixed_rows(0)
    X[77, 4] = np.inf
    with pytest.raises(DataError, match="row 77, column 4"):
        LIFE().fit(X, states=states)


def test_a_confounded_target_is_warned_of():
    X, states, _ = mixed_rows(0)
    with pytest.warns(LifestreamWarning, match="confounded"):
        LIFE(conditional=True).fit(X, states == "s0", states=states)


def test_importing_it_loads_neither_prefect_nor_distributed():
    code = (
        "from lifestream import LIFE; import sys; print({'prefect','distributed'}&{*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
