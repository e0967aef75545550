# `apply-deployments.sh` applies these. Workers import the flows from the installed package.
name: lifestream
pull: []

definitions:
  pool: &pool
    name: lifestream
    job_variables:
      env:
        DO_NOT_TRACK: "1"
        PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY: "false"

deployments:
  - name: inbox
    description: Ingest and check what has arrived, and refit by the config's policy.
    entrypoint: lifestream_flows.scheduled.watch
    work_pool: *pool
    parameters:
      config: "{{ $LIFESTREAM_CONFIG }}"
    schedules:
      - slug: every-five-minutes
        interval: 300
    # Passes may overlap, and the worker's `--limit` bounds how many do. A limit here would be a
    # lease in the server's memory: a restart during a pass would leave its slot taken for ever.
    concurrency_limit: null

  - name: by-hand
    description: Ingest the given files, then fit if there is no model, or else check.
    entrypoint: lifestream_flows.batch.run
    work_pool: *pool

  - name: by-hand
    description: Fit a new model version.
    entrypoint: lifestream_flows.batch.fit
    work_pool: *pool

  - name: by-hand
    description: Give a verdict on the rows that await one.
    entrypoint: lifestream_flows.batch.check
    work_pool: *pool
