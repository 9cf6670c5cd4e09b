#!/usr/bin/env bash
# A scaling study as Ray jobs: four sizes at the lengths in train.tokens, a Kneser-Ney baseline and a report.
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

# recipe=auto would fit these settings to each size and length, and the points should differ in nothing else.
held=(model.order=33 model.layers=3 model.ngram_rows=0 model.dropout=0 train.word_dropout=0 softmax.samples=512
    train.batch_size=2048 optimizer.lr=0.015 optimizer.weight_decay=0.01)
# shellcheck disable=SC2016  # Hydra fills in the interpolation.
job train -m "$data" --run "$folder/runs" "${held[@]}" \
    model.features=16,32,64,128 'model.hidden=${model.features}' ray.wait_seconds=900 "$@"
# An earlier call may have made the baseline already.
job eval "$folder/kn5" "$data" --split valid >/dev/null 2>&1 ||
    job ngram "$data" --out "$folder/kn5" "${for_ngram[@]}"
job report "$folder/runs" "$folder/kn5" --out "$folder/report"
