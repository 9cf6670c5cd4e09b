#!/usr/bin/env bash
# Prepare a corpus, train on it and evaluate, as Ray jobs. After an interruption, run it again.
#   jobs/prepare-train.sh http://127.0.0.1:8265 s3://bucket/corpus.txt.gz s3://bucket/study recipe=large
set -euo pipefail
usage="usage: $0 DASHBOARD CORPUS FOLDER [KEY=VALUE for prepare or train]..."
address=${1:?$usage} corpus=${2:?$usage} folder=${3:?$usage}
shift 3
job() { distlm submit --address "$address" -- "$@"; }

for_both=(ray.wait_seconds=900) for_prepare=() for_train=()
for setting in "$@"; do
    case ${setting%%[.=]*} in
        tokenizer | vocab | split | workers | format | encoding | text_field | split_lines | quoting | skip_bad | \
            record | wrap | keep_blank | word_field | contexts)
            for_prepare+=("$setting") ;;
        ray) for_both+=("$setting") ;;
        *) for_train+=("$setting") ;;
    esac
done

job prepare "$corpus" --out "$folder/data" "${for_both[@]}" "${for_prepare[@]}"
job train "$folder/data" --run "$folder/run" "${for_both[@]}" "${for_train[@]}"
job eval "$folder/run" "$folder/data"
