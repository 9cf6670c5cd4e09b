#!/usr/bin/env bash
# Runs the image's install step without Docker: on the files that the build would see, in a new environment.
set -euo pipefail
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir "$scratch/src"
sed -n 's/^!//p' docker/Dockerfile.dockerignore | xargs cp --recursive --parents --target-directory "$scratch/src"
PIP_COMPILE=false "$scratch/src/docker/install.sh" "$scratch/env"
rm -r "$scratch/src"
cd "$scratch"
env/bin/pip check
env/bin/distlm train --cfg job model=mlp9 >/dev/null
env/bin/distlm prepare "$OLDPWD"/docs/*.md --out data
env/bin/distlm train data --run run train.epochs=1 parallel.vocab=1 parallel.data=1 tracking.enabled=false
