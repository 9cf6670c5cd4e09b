#!/usr/bin/env bash
# Prepare a corpus, train on it and evaluate, as Ray jobs. After an interruption, run it again.
#   jobs/prepare-train.sh http://127.0.0.1:8265 s3://bucket/corpus.txt.gz s3://bucket/study parallel.max_workers=16
set -euo pipefail
usage="usage: $0 DASHBOARD CORPUS FOLDER [KEY=VALUE for train]..."
address=${1:?$usage} corpus=${2:?$usage} folder=${3:?$usage}
shift 3
job() { distlm submit --address "$address" -- "$@"; }

job prepare "$corpus" --out "$folder/data" ray.wait_seconds=900
job train "$folder/data" --run "$folder/run" ray.wait_seconds=900 "$@"
job eval "$folder/run" "$folder/data"
