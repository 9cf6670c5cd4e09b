#!/usr/bin/env bash
# Strong scaling over vocabulary shards, against the PyTorch baselines, as a Ray job.
#   jobs/bench.sh http://127.0.0.1:8265 s3://bucket/study/data s3://bucket/scaling 'bench.layouts=[1x1,4x1,16x1]'
set -euo pipefail
usage="usage: $0 DASHBOARD DATA FOLDER [KEY=VALUE]..."
address=${1:?$usage} data=${2:?$usage} folder=${3:?$usage}
shift 3
exec distlm submit --address "$address" -- bench "$data" --out "$folder" \
    'bench.layouts=[1x1,2x1,4x1,8x1]' ray.wait_seconds=900 "$@"
