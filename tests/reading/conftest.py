import os

import pytest


@pytest.fixture
def csv_file(tmp_path):
    """Saves text exactly as given, as a file that was finished long ago."""

    def save(text, name="table.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        os.utime(path, (0, 0))
        return path

    return save
