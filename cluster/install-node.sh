#!/usr/bin/env bash
# Installs distlm in ~/distlm, from the files that Ray's launcher has copied to this node.
set -euo pipefail
settings=~/distlm-cluster/node.env
if unfilled=$(grep -v '^#' "$settings" | grep -o -m 1 'YOUR_[A-Z_]*'); then
    echo "error: cluster/node.env still has $unfilled; fill it in, and run ray up again" >&2
    exit 2
fi
# shellcheck source=cluster/node.env
source "$settings"

python3 -m venv ~/distlm
# The versions are pinned, so that a node that starts next week matches the head.
install=(~/distlm/bin/pip install --quiet --constraint ~/distlm-pins.txt)
if [[ -n ${TORCH_INDEX:-} ]] && ! command -v nvidia-smi >/dev/null; then
    "${install[@]}" --no-deps --index-url "$TORCH_INDEX" torch
fi
"${install[@]}" ~/distlm-dist/*.whl
"${install[@]}" --force-reinstall --no-deps ~/distlm-dist/*.whl # A rebuilt wheel may have the same version.

grep -qsF "source $settings" ~/.bashrc || echo "source $settings" >>~/.bashrc
