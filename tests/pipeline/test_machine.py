"""What the operating system and the file system allow."""

import errno
import os
import stat

import psutil
import pytest

from lifestream import Store
from lifestream.compute.runner import _machine_memory
from tests.reading.helpers import sites

GB = 10**9


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"memory.max": GB}),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": GB}),
        ("0::/job", {"job/memory.max": 2 * GB, "job/memory.high": GB}),
        ("5:cpu:/a\n4:memory:/docker/1", {"memory/memory.limit_in_bytes": GB}),
    ],
    ids=["container", "SLURM", "systemd", "version 1"],
)
def test_the_budget_is_the_least_limit_of_any_cgroup(tmp_path, groups, files):
    assert _machine_memory(tmp_path) == psutil.virtual_memory().total
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert _machine_memory(tmp_path) == GB


def test_a_file_system_that_cannot_sync_folders(tmp_path, monkeypatch):
    def sync_only_files(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", sync_only_files)
    with Store(tmp_path / "store") as store:
        assert store.ingest(sites(), state_column="site").rows == 180
