import pytest

from lifestream import Store
from tests.planted import frame, mixed_rows


@pytest.fixture
def data():
    return mixed_rows(0)


@pytest.fixture
def source(tmp_path, data):
    X, states, _ = data
    frame(X, states).to_parquet(tmp_path / "rows.parquet")
    return tmp_path / "rows.parquet"


@pytest.fixture
def store(tmp_path, source):
    store = Store(tmp_path / "store")
    store.ingest(source, state_column="site")
    return store
