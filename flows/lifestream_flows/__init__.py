"""The steps over a store, as Prefect flows."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# Prefect reads these once, on import, and passes them on to any server that it starts.
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
os.environ.setdefault("PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY", "false")
# A first start builds the database, which on a busy machine outlasts the default of 20 s.
os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS", "300")

if TYPE_CHECKING:
    from lifestream_flows.batch import check, fit, ingest, moments, run
    from lifestream_flows.scheduled import watch

__all__ = ["check", "fit", "ingest", "moments", "run", "watch"]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    """Prefect is imported on first use, so that a command can start its server beforehand."""
    if name not in __all__:
        raise AttributeError(f"module 'lifestream_flows' has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{'scheduled' if name == 'watch' else 'batch'}"), name)
