"""The whole job on S3 and a cluster of separate processes, some of which are killed."""

import os
import threading
from contextlib import ExitStack

from tests.cluster.job import run_job, upload
from tests.cluster.proxy import DROP, Proxy
from tests.services import Dask


def test_the_job_survives_killed_workers_and_gives_the_local_result(s3, cli, inputs, tmp_path):
    local = run_job(cli, tmp_path / "store", inputs, tmp_path / "out.npy")

    # Each worker reaches S3 through a proxy of its own, which can kill it halfway through a write.
    moments_to_kill_at, killed, lock = ["/data/shards/", "/data/moments/"], [], threading.Lock()

    def fault_of(worker):
        def fault(request):
            answer = request.forward()
            with lock:
                due = moments_to_kill_at[len(killed) :][:1]
                writing = request.command == "PUT" and due and due[0] in request.path
                if writing and worker not in killed:
                    killed.append(worker)
                    worker.kill()
                    return DROP
            return answer

        return fault

    with ExitStack() as stack:
        # The scheduler needs no access to the data.
        dask = stack.enter_context(Dask(tmp_path, env=dict.fromkeys(s3.writer, "")))
        for _ in range(3):
            proxy = stack.enter_context(Proxy(s3.port))
            (worker,) = dask.workers(1, env={"AWS_ENDPOINT_URL": proxy.url})
            proxy.fault = fault_of(worker)
        store, output = s3.url(), f"{s3.url()}/out.npy"
        options = "--scheduler", dask.address
        remote = run_job(cli, store, upload(s3, inputs), output, *options, read=s3.get)

    assert len(killed) == 2
    remote.assert_equals(local)

    written = b"".join(map(s3.get, s3.list(store)))
    written += b"".join(log.read_bytes() for log in tmp_path.glob("*.log"))
    assert b"site0" in written
    for name in s3.writer:
        assert os.environ[name].encode() not in written
