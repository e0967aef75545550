"""Connecting to the Dask cluster that a config describes."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from lifestream.compute.config import ClusterConfig
from lifestream_storage.errors import InputError, StoreError

if TYPE_CHECKING:
    from distributed import Client, Security

_CONNECT_SECONDS = 10
_OUTAGE_SECONDS = 120
"""The timeout of later connections, which a call may need just as the network falters."""
_QUEUE_SECONDS = 3600


@contextmanager
def connected(config: ClusterConfig) -> Iterator[Client | None]:
    """A client of the cluster, once it has a worker. None if the config names no cluster.

    SLURM jobs are submitted on entry, and cancelled on exit.

    Raises
    ------
    InputError
        If the settings are wrong.
    StoreError
        If the cluster cannot be reached, or gets no worker in time.
    """
    if config.slurm:
        from lifestream.compute.slurm import slurm_client

        wait = config.wait_seconds or _QUEUE_SECONDS
        with slurm_client(config.slurm, config.tls, wait) as client:
            yield client
    elif config.scheduler is not None:
        from lifestream.compute.readiness import FIRST_WORKER_SECONDS, await_workers

        client = _reach(config.scheduler, config.tls.security() if config.tls else None)

        def not_reconnecting(record: logging.LogRecord) -> bool:
            """Dask logs the traceback of each try, but a lost scheduler is reported in words."""
            return not (record.exc_info and client.status != "running")

        logging.getLogger("distributed.client").addFilter(not_reconnecting)
        try:
            await_workers(client, config.wait_seconds or FIRST_WORKER_SECONDS)
            yield client
        finally:
            client.close()
            logging.getLogger("distributed.client").removeFilter(not_reconnecting)
    else:
        yield None


def _reach(address: str, security: Security | None) -> Client:
    from distributed import Client, Security
    from distributed.comm.addressing import get_address_host_port

    security = security or Security()  # as Dask's own configuration has it
    encrypted = address.startswith("tls://") or security.require_encryption
    if "://" not in address:
        address = f"{'tls' if encrypted else 'tcp'}://{address}"
    try:
        get_address_host_port(address)
    except (ValueError, NotImplementedError):
        raise InputError(
            f"{address!r} is not a scheduler's address, such as tcp://host:8786 or "
            "tls://host:8786, nor a .toml file."
        ) from None
    if encrypted:
        _require_tls(address, security)
    try:
        client = Client(address, security=security, set_as_default=False, timeout=_CONNECT_SECONDS)
    except OSError as error:
        advice = "trusts this certificate" if encrypted else "does not require tls://"
        raise StoreError(
            f"Cannot reach a Dask scheduler at {address} ({error.__cause__ or error}). Check "
            f"that it is running, and that it {advice}."
        ) from None
    client.rpc.timeout = _OUTAGE_SECONDS
    return client


def _require_tls(address: str, security: Security) -> None:
    if not address.startswith("tls://"):
        raise InputError(f"TLS is configured, so the address must begin with tls://: {address}")
    try:
        context = security.get_connection_args("client")["ssl_context"]
    except OSError as error:
        raise InputError(f"The TLS certificates or key cannot be loaded: {error}") from None
    if context is None:
        raise InputError(
            f"{address} needs certificates. Name them in [compute.tls], or set "
            "DASK_DISTRIBUTED__COMM__TLS__CA_FILE, ..._TLS__CLIENT__CERT and ..._TLS__CLIENT__KEY."
        )
