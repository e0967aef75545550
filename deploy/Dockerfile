# One image for the command, Prefect and Dask, so that all their versions agree.
# Build it from the top of the checkout: docker build -f deploy/Dockerfile -t lifestream:local .
FROM python:3.13-slim AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY lifestream lifestream
COPY storage storage
COPY flows flows
RUN python -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir '.[all]'

FROM python:3.13-slim
RUN useradd --create-home --uid 1000 lifestream
COPY --from=build /opt/venv /opt/venv
COPY deploy/prefect.yaml deploy/apply-deployments.sh /opt/lifestream/
ENV PATH=/opt/venv/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    DO_NOT_TRACK=1 \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY=false \
    PREFECT_SERVER_UI_STATIC_DIRECTORY=/home/lifestream/ui
USER 1000
WORKDIR /home/lifestream
CMD ["lifestream", "--help"]
