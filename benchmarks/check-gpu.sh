#!/usr/bin/env bash
# Runs all GPU checks, and writes their results to runs/. Arguments go to the benchmarks that read data.
cd "$(dirname "$0")/.." && mkdir -p runs && uv sync --extra test --extra benchmark || exit
exit_code=0
uv run --no-sync pytest tests/test_capture.py tests/test_gpu.py || exit_code=1
uv run --no-sync python -m benchmarks gpu-capture > runs/gpu-capture.json || exit_code=1
for name in gpu-job gpu-tables; do
  uv run --no-sync python -m benchmarks "$name" "$@" > "runs/$name.json" || exit_code=1
done
exit "$exit_code"
