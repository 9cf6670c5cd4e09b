#!/usr/bin/env bash
# Starts Ray on the job's nodes and trains. Three minutes before the time limit it saves and requeues itself.
# Submit it with distlm on the PATH, and DATA and RUN on shared storage:
#   sbatch --nodes=4 cluster/train.sbatch /shared/data --run /shared/runs/first recipe=large
# A job cannot close its own ports. "Open ports" in docs/clusters.md says what an administrator can do.
#SBATCH --job-name=distlm
#SBATCH --time=04:00:00
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

outlast() { # a signal ends `wait` early
    while kill -0 "$1" 2>/dev/null; do wait "$1" || true; done
}
start_ray() { # `ray start` keeps the limit on open files that it finds, and the usual 1,024 is too few.
    ulimit -Sn 65536 2>/dev/null || ulimit -Sn hard
    exec ray start --block --num-cpus="$SLURM_CPUS_ON_NODE" "$@" >/dev/null
}
stop_ray() {
    for pid in $(jobs -p); do
        kill "$pid" 2>/dev/null || true
        outlast "$pid"
    done
}

warned='' driver=''
trap 'warned=1; [[ -z $driver ]] || kill -USR1 "$driver" || true' USR1
trap '[[ -z $driver ]] || kill -TERM "$driver" || true' TERM
trap stop_ray EXIT

RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
head=$(python -c 'import ray; print(ray.util.get_node_ip_address())')
port=$((20000 + SLURM_JOB_ID % 10000))
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_ADDRESS=$head:$port RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=0

start_ray --head --node-ip-address="$head" --port="$port" --include-dashboard=false --disable-usage-stats &
ray=$!
until ray health-check --address="$RAY_ADDRESS" &>/dev/null; do
    kill -0 "$ray" 2>/dev/null || { echo "Ray's head did not start" >&2; exit 1; }
    sleep 1 || true
done
if ((others = SLURM_JOB_NUM_NODES - 1)); then
    srun --nodes="$others" --ntasks="$others" --exclude="$SLURMD_NODENAME" --whole \
        bash -c "$(declare -f start_ray); start_ray --address=$RAY_ADDRESS" &
fi
# The recipe and the default layout, a worker for each node, follow the cores that have joined.
timeout 600 python - <<'PYTHON'
import os, time, ray
ray.init(logging_level="error")
while len(ray.nodes()) < int(os.environ["SLURM_JOB_NUM_NODES"]):
    time.sleep(1)
PYTHON

code=75
if [[ -z $warned ]]; then
    distlm train "$@" &
    driver=$!
    outlast "$driver"
    wait "$driver" && code=0 || code=$?
fi
stop_ray # before a requeue, whose job may start here at once and needs the port
if [[ -n $warned ]] && ((code > 2)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
