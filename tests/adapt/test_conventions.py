"""The estimators among other tools: scikit-learn, pickle, NumPy and onnxruntime."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from lifestream import LIFE, Align, DataError, LIFEClassifier, LIFERegressor, LifestreamWarning
from tests.adapt.worlds import classes, types
from tests.estimators.test_pickles import rows_in

pytestmark = pytest.mark.filterwarnings("ignore::lifestream.LifestreamWarning")


@parametrize_with_checks([Align(), LIFEClassifier(), LIFERegressor()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_states_are_routed_through_pipelines_and_cross_validation():
    X, y, site = classes(0)

    def score(model, **params):
        with sklearn.config_context(enable_metadata_routing=True):
            params["groups"] = site
            return cross_val_score(model, X, y, cv=GroupKFold(2), params=params).mean()

    plain = score(LogisticRegression())
    assert score(make_pipeline(Align(mix="same"), LogisticRegression()), states=site) > plain + 0.1
    assert score(LIFEClassifier(), states=site) > plain + 0.1
    with pytest.warns(LifestreamWarning, match="enable_metadata_routing"):
        make_pipeline(Align(), LogisticRegression()).fit(X, y)


@pytest.mark.parametrize("kind", [Align, LIFEClassifier, LIFERegressor, "no target"])
def test_a_pickle_holds_no_row_and_goes_on_working(kind):
    X, _, y, site = types(1, [(1, 1, 1)] * 3, rows=80, width=4)
    site[0], X[1] = 9, X[1] + 8  # a state of one row, and a row far from all others
    model = Align().fit(X, states=site) if kind == "no target" else kind().fit(X, y, states=site)
    data = pickle.dumps(model)
    assert rows_in(data, X) == []
    method = "transform" if isinstance(model, Align) else "predict"
    after = getattr(pickle.loads(data), method)(X, site + 1)
    assert_array_equal(after, getattr(model, method)(X, site + 1))


def run(path, X):
    onnx.checker.check_model(path, full_check=True)
    onnxruntime.disable_telemetry_events()
    return onnxruntime.InferenceSession(path).run(None, {"X": X})


@pytest.mark.parametrize("labels", [["é", "b", "c"], [7, 10, 9]])
def test_an_exported_classifier_needs_only_numpy_or_onnxruntime(tmp_path, labels):
    X, y, site = classes(2, states=4)
    X, y = (X + 1e4).astype(np.float32), np.array(labels)[y]
    model = LIFEClassifier(heads="linear").fit(X, y, site)
    model.export(tmp_path / "m.npz"), model.export(tmp_path / "m.onnx")
    wanted, file = model.predict_proba(X[:150]), np.load(tmp_path / "m.npz")
    assert_allclose(softmax(X[:150] @ file["weights"] + file["bias"], 1), wanted, atol=1e-9)
    assert_array_equal(file["classes"], model.classes_)
    label, probabilities = run(tmp_path / "m.onnx", X[:150])
    assert_allclose(probabilities, wanted, atol=1e-6)
    assert_array_equal(label, model.predict(X[:150]))
    with pytest.raises(DataError, match=r"\.npz or \.onnx"):
        model.export(tmp_path / "m.txt")


@pytest.mark.parametrize("count", [0, 2, 3])
def test_onnx_gives_the_whole_blend_alone_and_adapted(tmp_path, count):
    rng = np.random.default_rng(count)
    site, signal = np.arange(1200) % 6, rng.normal(size=(1200, 3))
    y = np.sign(signal[:, 0]) * signal[:, 1] + (signal[:, 2] > 0.5) + rng.normal(0, 0.2, 1200)
    X = (signal + rng.normal(0, 0.5, (6, 3))[site]).astype(np.float32)
    X[::50, 1] = np.nan
    if count:
        y = np.digitize(y, [0, 0.8][: count - 1])
    model = (LIFEClassifier(class_weight={0: 3}) if count else LIFERegressor()).fit(X, y, site)
    assert "trees" in model.summary_
    assert "kernel" in model.summary_
    new = X[site == 0] + np.float32(1)
    new[3, 0] = 1e6
    for rows, states in (None, None), (new, np.zeros(len(new))):
        model.export(tmp_path / "m.onnx", rows, None if states is None else 0)
        outputs, predicted = run(tmp_path / "m.onnx", new), model.predict(new, states)
        wanted = model.predict_proba(new, states) if count else predicted[:, None]
        assert_allclose(outputs[-1], wanted, atol=1e-4)
        assert_allclose(outputs[0].ravel(), predicted, atol=1e-4)
        with pytest.raises(DataError, match="linear"):  # arrays would hold only a part of it
            model.export(tmp_path / "m.npz", rows)


def test_an_exported_alignment_keeps_its_types_and_covariates(tmp_path):
    X, _, _, site = types(3, [(1, 1, 1), (3, 1, 1)])
    X, age = X.astype(np.float32), pd.DataFrame({"age": np.arange(600, dtype=np.float32) % 50})
    align = Align().fit(X, states=site, covariates=age)
    align.export(tmp_path / "m.npz", 1), align.export(tmp_path / "m.onnx", 1)
    rows = np.column_stack([X, age])[300:]
    wanted = np.column_stack([align.transform(X, site, age), age])[300:]
    file = np.load(tmp_path / "m.npz")
    local = softmax(rows @ file["gate_weights"] + file["gate_bias"], 1) @ file["offsets"]
    assert_allclose(rows @ file["weights"] + file["bias"] + local, wanted, atol=1e-5)
    assert_allclose(run(tmp_path / "m.onnx", rows)[0], wanted, atol=1e-5)
    assert file["columns"][-1] == "age"


def test_lifes_features_can_be_weighted_undone_and_exported(tmp_path):
    X, _, site = classes(4, states=3)
    copies = np.random.default_rng(0).integers(0, 3, len(X))
    life = LIFE(3).fit(X, states=site, sample_weight=copies)
    repeated = LIFE(3).fit(np.repeat(X, copies, 0), states=np.repeat(site, copies))
    assert_allclose(life.components_, repeated.components_, atol=1e-8)
    features = life.transform(X)
    best = LinearRegression().fit(features, X, sample_weight=copies).predict(features)
    assert_allclose(life.inverse_transform(features), best, atol=1e-8)
    life.export(tmp_path / "m.onnx")
    assert_allclose(run(tmp_path / "m.onnx", X.astype(np.float32))[0], features, atol=1e-5)
