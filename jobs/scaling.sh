#!/usr/bin/env bash
# A scaling study as Ray jobs: four sizes at the lengths in train.tokens, a Kneser-Ney baseline and a report.
# Without train.tokens, it studies the scaling of speed instead, as bench.sh does.
# Later settings replace these. After an interruption, run it again.
#   jobs/scaling.sh http://127.0.0.1:8265 s3://bucket/study/data s3://bucket/scaling train.tokens=30M,100M,300M
set -euo pipefail
usage="usage: $0 DASHBOARD DATA FOLDER [KEY=VALUE]..."
address=${1:?$usage} data=${2:?$usage} folder=${3:?$usage}
[[ " ${*:4}" == *[\ +]train.tokens=* ]] || exec "$(dirname "$0")/bench.sh" "$@"
for_ngram=(ray.wait_seconds=900)
for setting in "${@:4}"; do
    [[ $setting != ray.* ]] || for_ngram+=("$setting")
done
shift 3
job() { distlm submit --address "$address" -- "$@"; }

# shellcheck disable=SC2016  # Hydra fills in the interpolation.
job train -m "$data" --run "$folder/runs" softmax=sampled softmax.samples=1024 model.tied=true model.order=5 \
    model.dropout=0 'model.hidden=${model.features}' train.batch_size=1024 train.patience=null \
    model.features=16,32,64,128 ray.wait_seconds=900 "$@"
# An earlier call may have made the baseline already.
job eval "$folder/kn5" "$data" --split valid >/dev/null 2>&1 ||
    job ngram "$data" --out "$folder/kn5" "${for_ngram[@]}"
job report "$folder/runs" "$folder/kn5" --out "$folder/report"
