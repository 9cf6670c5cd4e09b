#!/bin/sh
# install.sh PREFIX: the image's Python environment, at the pinned versions and without the tools for development.
set -eu
source=$(dirname "$0")/..
python3 -m venv "$1"
install="$1/bin/pip install --quiet --no-cache-dir --constraint $source/requirements.txt"
if [ -n "${TORCH_INDEX:-}" ]; then
    $install --no-deps --index-url "$TORCH_INDEX" torch
fi
$install "${source}[analysis]" "mlflow[auth]"
