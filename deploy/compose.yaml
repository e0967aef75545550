# The whole service on one host:
#   deploy/make-secrets.sh
#   docker compose -f deploy/compose.yaml up --build --detach
name: lifestream

x-lifestream: &lifestream
  image: lifestream:local
  pull_policy: never  # a registry's image of this name would be a stranger's
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-dask-tls: &dask-tls
  - {source: dask-cert, target: /etc/dask-tls/dask.crt}
  - {source: dask-key, target: /etc/dask-tls/dask.key}

services:
  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    entrypoint: [weed]
    # Only the S3 gateway asks for a password, so the other parts stay inside this container.
    command: >-
      server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false
      -master.volumeSizeLimitMB=1024 -volume.max=0
      -s3 -s3.ip.bind=0.0.0.0 -s3.port=8333 -s3.port.iceberg=0
    env_file: [secrets/s3.env]
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["s3:/data"]
    mem_limit: 2g
    healthcheck:  # healthy once the bucket exists, which the first check sees to
      test: >-
        echo s3.bucket.list | weed shell -master=127.0.0.1:9333 | grep -qw lifestream
        || { echo s3.bucket.create -name lifestream | weed shell -master=127.0.0.1:9333; false; }
      interval: 10s
      start_period: 2m

  postgres:
    image: postgres:17
    restart: unless-stopped
    env_file: [secrets/postgres.env]
    volumes: ["postgres:/var/lib/postgresql/data"]
    mem_limit: 1g
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=prefect]
      interval: 10s
      start_period: 2m

  prefect-server:
    <<: *lifestream
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: prefect server start --host 0.0.0.0 --port 4200
    env_file: [settings.env, secrets/prefect-server.env]
    ports: ["127.0.0.1:4200:4200"]
    mem_limit: 2g
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request as r; r.urlopen("http://127.0.0.1:4200/api/health")
      interval: 10s
      start_period: 3m

  deployments:
    <<: *lifestream
    restart: "no"
    command: sh /opt/lifestream/apply-deployments.sh /etc/lifestream/lifestream.toml
    env_file: [settings.env, secrets/prefect-client.env]
    mem_limit: 1g
    depends_on:
      prefect-server: {condition: service_healthy}

  prefect-worker:
    <<: *lifestream
    command: prefect worker start --pool lifestream --limit 2 --install-policy never
    env_file: [settings.env, secrets/prefect-client.env, secrets/s3.env]
    secrets: *dask-tls
    configs:
      - {source: lifestream, target: /etc/lifestream/lifestream.toml}
    mem_limit: 4g
    depends_on:
      deployments: {condition: service_completed_successfully}
      s3: {condition: service_healthy}
      dask-worker: {condition: service_started}

  # Dask's HTTP pages ask for no password, so they too stay inside their containers.
  dask-scheduler:
    <<: *lifestream
    command: >-
      dask scheduler --host dask-scheduler --port 8786 --protocol tls
      --no-dashboard --dashboard-address 127.0.0.1:8787
    env_file: [settings.env]
    secrets: *dask-tls
    mem_limit: 2g

  dask-worker:
    <<: *lifestream
    command: >-
      dask worker tls://dask-scheduler:8786 --nthreads 2 --memory-limit 3500MiB
      --no-dashboard --dashboard-address 127.0.0.1:0
    env_file: [settings.env, secrets/s3.env]
    secrets: *dask-tls
    scale: 2
    cpus: 2
    mem_limit: 4g
    depends_on: [dask-scheduler]

configs:
  lifestream: {file: lifestream.toml}

secrets:
  dask-cert: {file: secrets/dask.crt}
  dask-key: {file: secrets/dask.key}

volumes:
  s3:
  postgres:
