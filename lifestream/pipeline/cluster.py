"""A Dask cluster, as `Compute` sees it."""

from __future__ import annotations

import warnings
from functools import cached_property
from typing import Any

from distributed import Client, KilledWorker, as_completed

from lifestream.pipeline.progress import Advance
from lifestream_storage.errors import StoreError

_WAIT_SECONDS = 600


class Cluster:
    """Connects on first use. A client that the caller made stays open."""

    def __init__(self, client: Client | str) -> None:
        self._given = client

    @cached_property
    def client(self) -> Client:
        if not isinstance(self._given, str):
            return self._given
        try:
            return Client(self._given, set_as_default=False, timeout=10)
        except (OSError, ValueError) as error:
            raise StoreError(f"Cannot reach a Dask scheduler at {self._given}: {error}") from None

    def processes(self) -> int:
        return len(self._workers())

    def worker_size(self) -> tuple[int, int]:
        """The memory and the threads of the tightest worker."""
        workers = self._workers()
        # Dask pauses a worker at 80% of its limit.
        memory = min(int(0.8 * (worker["memory_limit"] or 2**50)) for worker in workers)
        return memory, max(worker["nthreads"] for worker in workers)

    def run(
        self, graph: dict[Any, Any], outputs: list[Any], sizes: dict[Any, float], advance: Advance
    ) -> list[Any]:
        inner = sizes.keys() - set(outputs)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            futures = self.client.get(graph, [*outputs, *inner], sync=False)
        results = futures[: len(outputs)]
        pending = as_completed(futures, loop=self.client.loop)
        del futures  # so that the workers can drop what has been merged
        try:
            for future in pending:
                if future.status != "finished":
                    future.result()
                advance(sizes.get(future.key, 0))
            return self.client.gather(results)
        except KilledWorker as error:
            raise StoreError(
                "A task killed its worker several times, most likely for lack of memory. "
                "Pass a lower --memory, or give the workers more."
            ) from error
        finally:
            pending.clear()
            self.client.cancel(results)

    def close(self) -> None:
        if isinstance(self._given, str) and "client" in vars(self):
            vars(self).pop("client").close()

    def _workers(self) -> list[dict[str, Any]]:
        self.client.wait_for_workers(1, timeout=_WAIT_SECONDS)
        return list(self.client.scheduler_info(n_workers=-1)["workers"].values())
