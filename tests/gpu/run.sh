#!/usr/bin/env bash
# Runs every test that needs a GPU:  tests/gpu/run.sh [BUILD_DIR]
# It builds nothing. To test on another machine, copy this tree with BUILD_DIR/sluice and the
# programs in BUILD_DIR/tests; that machine needs the driver, and Python with pytest, numpy and Pillow.
# The tests of several ranks also need NCCL, and share one GPU.
set -euo pipefail
build=$(realpath "${1:-build}")
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}

for program in ops_gpu ops_spark ops_ampere stall_gpu; do
    "$build/tests/$program"
done
for program in engine_drafts engine_batching engine_compressed engine_prompt_logprobs; do
    SLUICE_SOURCE_DIR=$PWD SLUICE_TEST_DEVICE=cuda "$build/tests/$program"
done
# NCCL may have come from pip, as with PyTorch.
if nccl=$("$python" -c 'import nvidia.nccl as n; print(*n.__path__)' 2>/dev/null); then
    export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$nccl/lib
fi
# By name, so that a run that is cut short still says what passed.
SLUICE_BUILD_DIR=$build "$python" -u -m pytest -v -m gpu tests/cli tests/server

if ! command -v compute-sanitizer >/dev/null; then
    echo "SKIPPED: memcheck and racecheck, because compute-sanitizer is not on the PATH"
    exit
fi
sanitize() {
    compute-sanitizer --error-exitcode 1 "$@" "$build/tests/ops_gpu" --small | tail -n 3
}
sanitize --tool memcheck
# racecheck sees races where one lane arrives at a barrier for its whole warp, as in the first two of these.
# The third reads vectors ahead that it then leaves unused.
sanitize --tool racecheck --kernel-name-exclude kns=decode_kernel \
    --kernel-name-exclude kns=gemm_hopper_kernel --kernel-name-exclude kns=gemm_kernel
