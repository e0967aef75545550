"""The job with client, scheduler, workers and S3 on separate hosts that share no folder."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.cluster.job import run_job, write_inputs
from tests.cluster.network import Network, copy, runner
from tests.services import S3, Dask, program, until

pytestmark = pytest.mark.infrastructure


@pytest.mark.parametrize(("victim", "seconds"), [("s3", 90), ("worker1", 60), ("scheduler", 15)])
def test_the_job_survives_a_host_being_cut_off(cli, tmp_path, victim, seconds):
    inputs = write_inputs(tmp_path / "inputs", files=15, rows=60_000)
    local = run_job(cli, tmp_path / "store", inputs, tmp_path / "local.npy")
    (tmp_path / "s3").mkdir()

    with Network() as network:

        def apart(name):
            """A host with an empty disk of its own in the place of this test's folder."""
            own = 'mount -t tmpfs none "$0" && cd "$0" && TMPDIR="$0" exec "$@"'
            return [*network.host(name), "unshare", "--mount", "sh", "-c", own, str(tmp_path)]

        storage = network.host("s3")
        s3 = network.enter_context(S3(tmp_path / "s3", network.addresses["s3"], storage))
        at_s3, source = runner(storage, s3.environment), s3.url()
        for file in inputs.iterdir():
            copy(at_s3, file, f"{source}/{file.name}")

        within = apart("scheduler")
        dask = Dask(tmp_path, host=network.addresses["scheduler"], within=within)
        network.enter_context(dask)
        for name in ("worker1", "worker2"):
            dask.workers(1, within=apart(name), env=s3.environment)
        client = runner(apart("client"), s3.environment)
        assert client("ls", tmp_path).out == ""

        def read(url):
            return copy(at_s3, url, tmp_path / "remote.npy").read_bytes()

        job = partial(run_job, partial(client, program("lifestream")), s3.url(), source, read=read)
        with ThreadPoolExecutor(1) as background:
            remote = background.submit(job, f"{s3.url()}/out.npy", "--scheduler", dask.address)
            until(lambda: remote.done() or network.sent_by("worker1") > 5e6, "rows to be written")
            network.cut(victim)
            assert not remote.done(), remote.result()
            time.sleep(seconds)
            network.plug(victim)
            remote.result().assert_equals(local)

        if victim == "worker1":
            assert f"Remove worker addr: tcp://{network.addresses[victim]}" in dask.scheduler.output
