#!/bin/sh
# Usage: make-secrets.sh [FOLDER]
#
# Write random passwords and Dask's TLS certificates to FOLDER, by default secrets/ beside this
# script, where Compose and Kustomize look for them.
set -eu

folder=${1:-$(dirname "$0")/secrets}
if [ -e "$folder" ]; then
    echo "$folder exists, and a database may depend on its passwords. Remove it first." >&2
    exit 2
fi
# The folder keeps other users out. Its files stay readable, as containers have their own user.
umask 022
mkdir -m 700 "$folder"
trap 'rm -r "$folder"' EXIT

database=$(openssl rand -hex 24)
prefect=admin:$(openssl rand -hex 24)
cat > "$folder/postgres.env" <<END
POSTGRES_USER=prefect
POSTGRES_PASSWORD=$database
END
cat > "$folder/prefect-server.env" <<END
PREFECT_SERVER_DATABASE_CONNECTION_URL=postgresql+asyncpg://prefect:$database@postgres:5432/prefect
PREFECT_SERVER_API_AUTH_STRING=$prefect
END
cat > "$folder/prefect-client.env" <<END
PREFECT_API_AUTH_STRING=$prefect
END
cat > "$folder/s3.env" <<END
AWS_ACCESS_KEY_ID=$(openssl rand -hex 10)
AWS_SECRET_ACCESS_KEY=$(openssl rand -hex 24)
AWS_REGION=us-east-1
AWS_ENDPOINT_URL=http://s3:8333
END

# Dask admits any peer that holds a trusted certificate, so one serves as authority and identity.
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 825 \
    -subj /CN=lifestream-dask -keyout "$folder/dask.key" -out "$folder/dask.crt"
chmod 644 "$folder/dask.key"
trap - EXIT
