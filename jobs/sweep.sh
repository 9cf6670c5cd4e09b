#!/usr/bin/env bash
# Three learning rates with two seeds each, as a Ray job. Later settings replace these.
#   jobs/sweep.sh http://127.0.0.1:8265 s3://bucket/study/data s3://bucket/sweep model.hidden=64,256
set -euo pipefail
usage="usage: $0 DASHBOARD DATA FOLDER [KEY=VALUE]..."
address=${1:?$usage} data=${2:?$usage} folder=${3:?$usage}
shift 3
exec distlm submit --address "$address" -- train -m "$data" --run "$folder" \
    optimizer.lr=0.01,0.02,0.04 seed=0,1 ray.wait_seconds=900 "$@"
