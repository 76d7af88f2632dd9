#!/usr/bin/env bash
# Runs a command with vLLM's real GPU worker and runner, on an H100 that the CPU emulates.
# Usage: scripts/cuda_bed.sh COMMAND... $CUDA_BED_MEMORY_MIB is the room for the KV cache.
set -euo pipefail
if (($# == 0)); then
  echo "Usage: $0 COMMAND..., such as: $0 vllm serve MODEL --enforce-eager" >&2
  exit 2
fi
root=$(cd "$(dirname "$(readlink -f "$0")")/.." && pwd)
bed=$root/tests/beds/cuda
driver=$root/.venv-cuda-bed/libcuda.so.1

"$root/scripts/set_up.sh"
if [[ ! $driver -nt $bed/driver.c ]]; then
  if ! command -v "${CC:-cc}" >/dev/null; then
    echo "The CUDA bed needs a C compiler, once; CC can name it." >&2
    exit 2
  fi
  mkdir -p "${driver%/*}"
  "${CC:-cc}" -shared -fPIC -Wl,-soname,libcuda.so.1 -o "$driver.$$" "$bed/driver.c"
  mv "$driver.$$" "$driver" # Whole or not at all, for a bed that starts meanwhile.
fi

export VIRTUAL_ENV=$root/.venv
export PATH=$VIRTUAL_ENV/bin:$PATH
export LD_LIBRARY_PATH=${driver%/*}${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
# vLLM finds the bed's platform plugin there, in every process.
export PYTHONPATH=$bed${PYTHONPATH:+:$PYTHONPATH}
if [[ -v VLLM_PLUGINS ]]; then
  export VLLM_PLUGINS=${VLLM_PLUGINS:+$VLLM_PLUGINS,}cuda_bed
fi

# Given an empty list, vLLM keeps Triton on without a GPU.
export CUDA_VISIBLE_DEVICES=
export TRITON_INTERPRET=1
# Unlike TORCH_COMPILE_DISABLE, this leaves vLLM's configuration as it is on a GPU.
export TORCHDYNAMO_DISABLE=1
export VLLM_USE_FLASHINFER_SAMPLER=0 VLLM_USE_DEEP_GEMM=0
export VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
export HUMMING_DISABLE_PARALLEL_BUILD=1 # Or each engine starts to compile a launcher for CUDA.
exec "$@"
