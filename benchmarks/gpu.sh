#!/usr/bin/env bash
# Run the GPU tests and then the GPU benchmarks, with random weights and no download.
# Usage: gpu.sh [cuda|mps]
set -euo pipefail
cd "$(dirname "$0")/.."
device=${1:-cuda}
directory=$(mktemp -d)
trap 'rm -r "$directory"' EXIT

if python -c 'import sys; sys.exit(sys.version_info >= (3, 14))'; then
    python benchmarks/backport.py "$directory/repository"
    cd "$directory/repository"
    export PYTHONPATH=$PWD/src${PYTHONPATH:+:$PYTHONPATH}
fi

python -m pytest -q tests/test_gpu.py -k "$device" --numprocesses=auto --maxprocesses=8 --dist=load
python benchmarks/full_size.py "$directory/model" --half
options=(--model "$directory/model" --device "$device")
python benchmarks/step.py "${options[@]}"
if [ "$device" = cuda ]; then
    python benchmarks/whole_run.py "${options[@]}" --images 4 --steps 20 --memory-limit 4
fi
python benchmarks/whole_run.py "${options[@]}" --images 4 --steps 300
