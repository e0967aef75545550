#!/bin/sh
# Usage: apply-deployments.sh CONFIG
#
# Make the work pool and the deployments on the server in PREFECT_API_URL, or update them.
# CONFIG is the absolute path at which Prefect's workers find the TOML file.
set -eu

: "${PREFECT_API_URL:?must name a Prefect server, such as http://127.0.0.1:4200/api}"
case "${1:-}" in
    /*) export LIFESTREAM_CONFIG="$1" ;;
    *) echo "Usage: $0 /absolute/path/on/the/workers.toml" >&2; exit 2 ;;
esac
export DO_NOT_TRACK=1

cd "$(dirname "$0")"
# An existing pool keeps its settings.
if ! prefect --no-prompt work-pool inspect lifestream > /dev/null 2>&1; then
    prefect --no-prompt work-pool create lifestream --type process
fi
prefect --no-prompt deploy --all
