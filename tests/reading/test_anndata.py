import anndata
import numcodecs
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import zarr
from scipy import sparse

from lifestream import Store
from lifestream_storage.batch import Batch
from lifestream_storage.writing import write_table
from tests.reading.helpers import mentions, read, refusal

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::FutureWarning", "ignore:.*infer_string"
)
X = np.random.default_rng(0).poisson(0.5, (30, 4)).astype("f4")
PCA = np.random.default_rng(1).normal(size=(30, 2))
DONORS = list("pqr") * 10


@pytest.fixture(autouse=True)
def text_as_objects():
    """Older versions of anndata cannot write the strings of pandas 3."""
    with pd.option_context("future.infer_string", False):
        yield


def cells(matrix=sparse.csr_matrix):
    obs = {"donor": pd.Categorical(DONORS), "counts": X.sum(axis=1), "A": 1}
    return anndata.AnnData(
        matrix(X),
        pd.DataFrame(obs, [f"c{i}" for i in range(30)]),
        pd.DataFrame(index=list("ABCB")),
        layers={"counts": matrix(2 * X)},
        obsm={"X_pca": PCA},
    )


@pytest.mark.parametrize("matrix", [np.array, sparse.csr_matrix, sparse.csc_matrix])
@pytest.mark.parametrize("form", ["memory", "h5ad", "zarr", "backed"])
def test_x_holds_the_features_and_obs_the_roles(tmp_path, matrix, form):
    source = data = cells(matrix)
    if form != "memory":
        source = tmp_path / ("t.zarr" if form == "zarr" else "t.h5ad")
        (data.write_zarr if form == "zarr" else data.write_h5ad)(source)
        source = anndata.read_h5ad(source, backed="r") if form == "backed" else source
    table = read(source, state_column="donor", carry=("obs_names",), block_bytes=200)
    np.testing.assert_array_equal(table.features, X, strict=True)
    assert (table.names, table.state) == (("A", "B", "C", "B-1"), DONORS)
    assert table.batches[0].carried["obs_names"][0].as_py() == "c0"
    assert len(table.batches) > 1
    for names, values in [(("X_pca_0", "X_pca_1"), PCA), (("layers/counts:C",), 2 * X[:, [2]])]:
        others = ("X", *(f"layers/counts:{gene}" for gene in ("A", "B", "B-1")))
        np.testing.assert_array_equal(read(source, features=names, exclude=others).features, values)


def test_a_pickle_deep_in_a_zarr_is_refused(tmp_path):
    cells().write_zarr(tmp_path / "t.zarr")
    for name in tmp_path.glob("t.zarr/.zmetadata"):
        name.unlink()
    options = {"zarr_format": 2, "compressors": [numcodecs.Pickle()], "overwrite": True}
    zarr.create_array(tmp_path / "t.zarr/obs/counts", shape=30, dtype="f8", **options)
    mentions(refusal(tmp_path / "t.zarr"), "pickled")


def test_an_output_opens_in_anndata(tmp_path):
    carried = pa.table({"obs_names": ["u", "v", "w"], "donor": ["p", None, "p"], "n": [1, 2, 3]})
    batches = [Batch(PCA[rows], carried=carried[rows]) for rows in (slice(2), slice(2, 3))]
    with pd.option_context("future.infer_string", True):
        write_table(str(tmp_path / "o.h5ad"), ["life0", "life1"], batches)
    found = anndata.read_h5ad(tmp_path / "o.h5ad")
    np.testing.assert_array_equal(found.X, PCA[:3])
    assert (list(found.obs_names), list(found.var_names)) == (list("uvw"), ["life0", "life1"])
    assert (found.obs.donor.cat.codes.tolist(), found.obs.n.tolist()) == ([0, -1, 0], [1, 2, 3])


def test_a_transformed_anndata_keeps_its_cells_and_their_annotations(tmp_path):
    (data := cells()).write_h5ad(path := tmp_path / "t.h5ad")
    with Store(tmp_path / "store") as store, pd.option_context("future.infer_string", True):
        store.ingest(path, state_column="donor")
        model = store.fit(n_components=2)
        store.transform(path, to=tmp_path / "o.h5ad")
    found = anndata.read_h5ad(tmp_path / "o.h5ad")
    np.testing.assert_allclose(found.X, (X - model.mean) @ model.components.T, atol=1e-5)
    assert (list(found.obs_names), list(found.obs.donor)) == (list(data.obs_names), DONORS)
    np.testing.assert_array_equal(found.obs["counts"], X.sum(axis=1))
