#!/bin/bash
# One lifestream command on a Dask cluster that fills this allocation, a worker for each task:
#   sbatch --ntasks=8 deploy/slurm/lifestream.sbatch fit /shared/store --conditional
#
# Submit it with lifestream's environment active, from a folder that every node sees. The job's
# exit status is the command's. Set INTERFACE (such as ib0) if host names lead to the wrong network.
#SBATCH --job-name=lifestream
#SBATCH --ntasks=2
#SBATCH --cpus-per-task=4
#SBATCH --mem-per-cpu=2G
#SBATCH --time=01:00:00
set -euo pipefail

if [ $# -eq 0 ]; then
    echo "Usage: sbatch lifestream.sbatch COMMAND [ARGUMENT]..." >&2
    exit 2
fi

# Other users can reach these nodes, so Dask admits only holders of a key made for this job.
private=$(mktemp -d "$PWD/.lifestream-$SLURM_JOB_ID-XXXXXX")
# Not every SLURM ends what a job leaves running.
finish() {
    jobs -p | xargs --no-run-if-empty kill || true
    wait
    rm -rf "$private"
}
trap finish EXIT
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 90 \
    -subj /CN=lifestream-dask -keyout "$private/key" -out "$private/cert"
export DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION=True
export DASK_DISTRIBUTED__COMM__TLS__CA_FILE=$private/cert
for role in SCHEDULER WORKER CLIENT; do
    export "DASK_DISTRIBUTED__COMM__TLS__${role}__CERT=$private/cert"
    export "DASK_DISTRIBUTED__COMM__TLS__${role}__KEY=$private/key"
done

log=lifestream-$SLURM_JOB_ID-dask.log
common=(--scheduler-file "$private/scheduler.json" --protocol tls)
common+=(--no-dashboard --dashboard-address 127.0.0.1:0 ${INTERFACE:+--interface "$INTERFACE"})
host=(--host "$(hostname)")
if [ -n "${INTERFACE:-}" ]; then host=(); fi

dask scheduler "${common[@]}" "${host[@]}" --port 0 >> "$log" 2>&1 &
# Dask finds each worker's memory limit in the cgroup that SLURM gives it, but may find none.
memory=${SLURM_MEM_PER_CPU:+$((SLURM_MEM_PER_CPU * SLURM_CPUS_PER_TASK))MiB}
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" dask worker "${common[@]}" \
    --nthreads "$SLURM_CPUS_PER_TASK" --memory-limit "${memory:-auto}" >> "$log" 2>&1 &

address=$(timeout 600 python -c '
import sys
from distributed import Client
with Client(scheduler_file=sys.argv[1]) as client:
    client.wait_for_workers(int(sys.argv[2]))
    print(client.scheduler.address)
' "$private/scheduler.json" "$SLURM_NTASKS") || {
    echo "The Dask cluster did not start. See $log." >&2
    exit 1
}

lifestream "$@" --scheduler "$address"
