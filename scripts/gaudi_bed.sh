#!/usr/bin/env bash
# Runs a command with unmodified vllm-gaudi on an emulated Gaudi, and sets that up on first use.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
bed=$root/.venv-gaudi

fail() {
  echo "gaudi_bed.sh: $1" >&2
  exit 2
}

usage() {
  cat <<'END'
Usage: scripts/gaudi_bed.sh COMMAND...

Runs COMMAND with vLLM 0.26 and vllm-gaudi 0.26 on an emulated hpu device, for example
`vllm serve MODEL`, `python script.py` or `vllm-toy parity --device hpu`.

  VLLM_GAUDI_SOURCE    vllm-gaudi's source: an archive, a directory or a URL (default: GitHub)
  GAUDI_BED_CACHE_GIB  the free memory that the device reports, for the KV cache (default: 1)
  VLLM_SKIP_WARMUP     false runs every warm-up, which is slow (default: true)
END
}

case ${1:-} in
  "") usage >&2; exit 2 ;;
  -h | --help) usage; exit 0 ;;
esac

export GAUDI_BED_CACHE_GIB=${GAUDI_BED_CACHE_GIB:-1}
[[ $GAUDI_BED_CACHE_GIB =~ ^[0-9]*\.?[0-9]+$ ]] ||
  fail "GAUDI_BED_CACHE_GIB must be a number, not '$GAUDI_BED_CACHE_GIB'."
[[ ${PT_HPU_LAZY_MODE:-0} == 0 ]] || fail "the bed has no lazy mode; unset PT_HPU_LAZY_MODE."
if [[ -n ${VLLM_GAUDI_SOURCE:-} && $VLLM_GAUDI_SOURCE != *://* ]]; then
  [[ -e $VLLM_GAUDI_SOURCE ]] || fail "VLLM_GAUDI_SOURCE names $VLLM_GAUDI_SOURCE, which does not exist."
  VLLM_GAUDI_SOURCE=$(realpath "$VLLM_GAUDI_SOURCE")
fi

mkdir -p "$bed"
(cd "$root" && flock "$bed/lock" tests/beds/gaudi/set_up.sh </dev/null >&2)
unset VLLM_GAUDI_SOURCE # vLLM warns of variables that start with its name.

# All of the bed travels in the environment, so the command's subprocesses are on it too.
export PATH=$root/.venv-0.26/bin:$PATH
export PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}$root/tests/beds/gaudi:$bed/packages
export GAUDI_BED_LIBRARY=$bed/device.so
export PYTEST_ADDOPTS="-p no:vllm_gaudi_compat ${PYTEST_ADDOPTS:-}"
export VLLM_SKIP_WARMUP=${VLLM_SKIP_WARMUP:-true}
export VLLM_NO_USAGE_STATS=${VLLM_NO_USAGE_STATS:-1}
export HUMMING_DISABLE_PARALLEL_BUILD=1 # Or each engine starts to compile a launcher for CUDA.
export VLLM_HOST_IP=${VLLM_HOST_IP:-127.0.0.1}
export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-lo}
exec "$@"
