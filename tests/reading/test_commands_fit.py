"""Tables that read well but are awkward to fit."""

import numpy as np
import pandas as pd
import pytest

from lifestream import LIFE
from tests.reading.helpers import mentions, sites

pytestmark = pytest.mark.usefixtures("in_empty_folder")


@pytest.fixture
def fit(cli):
    """Ingests each frame as a CSV file into a new store, and fits."""
    stores = iter(range(10))

    def run(*frames, ingest=(), options=()):
        store = f"store{next(stores)}"
        for i, frame in enumerate(frames):
            name = f"{store}-{i}.csv"
            frame.to_csv(name, index=False)
            ran = cli("ingest", store, name, "--state-column", "site", *ingest)
            assert ran.code == 0, ran.err
        return cli("fit", store, *options, "--json")

    return run


def test_a_large_offset_changes_nothing(fit):
    frame = sites().round()
    near, far = fit(frame), fit(frame.assign(a=frame.a + 1e9))
    np.testing.assert_allclose(far.json["eigenvalues"], near.json["eigenvalues"], rtol=1e-6)


@pytest.mark.parametrize("rows", [1, 2])
def test_a_tiny_state_is_named_and_the_result_is_finite(fit, rows):
    frames = sites(), sites(["tiny"], rows=rows, seed=1)
    mentions(fit(*frames, options=["--shrinkage", 0]).err, "'tiny'", "Use shrinkage")
    ran = fit(*frames)
    mentions(ran.err, "'tiny'")
    assert np.isfinite([ran.json["dependence"], *ran.json["eigenvalues"]]).all()


def test_constant_duplicate_and_collinear_columns_are_dropped_and_reported(fit):
    frame = sites()
    padded = fit(frame.assign(flat=3.7, twin=frame.a, total=frame.b + frame.c), options=["-k", 1])
    np.testing.assert_allclose(padded.json["eigenvalues"], fit(frame).json["eigenvalues"], 1e-6)
    mentions(padded.err, "'flat'", "'twin'", "'total'")


def test_a_class_that_comes_late_or_is_absent_from_a_state(fit):
    early = sites().assign(y=["cat", "dog"] * 90)
    late = sites("st", seed=1).assign(y=["ant", "dog"] * 30 + ["ant", "cat", "dog"] * 20)
    ran = fit(early, late, ingest=["--target", "y"], options=["--conditional"])
    whole = pd.concat([early, late])
    life = LIFE(conditional=True).fit(whole[["a", "b", "c"]], whole.y, states=whole.site)
    np.testing.assert_allclose(ran.json["eigenvalues"], life.eigenvalues_, rtol=1e-8)


def test_one_state_is_not_enough(fit):
    ran = fit(sites("p"))
    assert ran.code == 2
    mentions(ran.err, "two", "'p'")


def test_too_many_features_for_a_dense_fit_names_the_memory_and_the_option(cli):
    for seed, name in enumerate("pq"):
        np.save(f"{name}.npy", np.random.default_rng(seed).random((12, 9000), np.float32))
    cli("ingest", "store", "p.npy", "q.npy", "--state-from", "filename")
    ran = cli("fit", "store")
    assert ran.code == 2
    mentions(ran.err, "9,000", " GB", "--rank")
    assert len(cli("fit", "store", "--rank", 3, "--json").json["eigenvalues"]) == 3
