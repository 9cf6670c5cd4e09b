#!/usr/bin/env bash
# A scaling study as Ray jobs: four widths at the lengths in train.tokens, a Kneser-Ney baseline and a report.
# Later settings replace these. After an interruption, run it again.
#   jobs/scaling.sh http://127.0.0.1:8265 s3://bucket/study/data s3://bucket/scaling train.tokens=30M,100M,300M
set -euo pipefail
usage="usage: $0 DASHBOARD DATA FOLDER train.tokens=LENGTH,... [KEY=VALUE]..."
address=${1:?$usage} data=${2:?$usage} folder=${3:?$usage}
if [[ " ${*:4}" != *[\ +]train.tokens=* ]]; then
    echo "error: a scaling study needs lengths, such as train.tokens=1M,2M,4M; jobs/bench.sh measures speed" >&2
    exit 2
fi
for_ngram=(ray.wait_seconds=900)
for setting in "${@:4}"; do
    [[ $setting != ray.* ]] || for_ngram+=("$setting")
done
shift 3
job() { distlm submit --address "$address" -- "$@"; }

# The width is recipe=auto's one dial. It derives the depth, the batch and the rest from that and the length.
job train -m "$data" --run "$folder/runs" model.features=32,48,64,96 ray.wait_seconds=900 "$@"
# An earlier call may have made the baseline already.
job eval "$folder/kn5" "$data" --split valid >/dev/null 2>&1 ||
    job ngram "$data" --out "$folder/kn5" "${for_ngram[@]}"
job report "$folder/runs" "$folder/kn5" --out "$folder/report"
