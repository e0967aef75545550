"""A Prefect server that lasts as long as one command, for users who have configured none.

Prefect's own temporary server takes twice as long to start, as the caller first imports the whole
server too, and it outlives a caller that is killed. This module imports no Prefect until the
server's process is under way, so that the two load side by side.
"""

from __future__ import annotations

import gc
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from lifestream_flows.server_process import HOST, Server, end_with_parent, started


@contextmanager
def temporary_server() -> Iterator[Server]:
    """Start the server on a free port, without waiting for it to be ready."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    with started([__name__, str(port)], port, os.environ) as server:
        yield server


def _serve(port: int) -> None:
    gc.disable()  # loading makes many objects and frees none
    os.environ |= {"PREFECT_UI_ENABLED": "0", "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "0"}
    from prefect.settings import get_current_settings

    if get_current_settings().api.url:  # a profile names a server, which the caller will use
        return
    import uvicorn
    from prefect.server.api.server import create_app

    app = create_app(ephemeral=True, final=True)
    gc.freeze()
    gc.enable()
    uvicorn.run(app, host=HOST, port=port, lifespan="on", log_level="error")


if __name__ == "__main__":
    end_with_parent()
    _serve(int(sys.argv[1]))
