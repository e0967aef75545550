"""The steps over a store, as Prefect flows."""

import os

# Prefect reads these once, on import, and passes them on to any server that it starts.
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
os.environ.setdefault("PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY", "false")
# A first start builds the database, which on a busy machine outlasts the default of 20 s.
os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS", "300")

from lifestream_flows.batch import check, fit, ingest, moments, run
from lifestream_flows.scheduled import watch

__all__ = ["check", "fit", "ingest", "moments", "run", "watch"]
