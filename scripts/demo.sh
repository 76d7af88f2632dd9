#!/usr/bin/env bash
# Sets everything up and runs `vllm-toy demo`, which gets the arguments.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/set_up.sh"
exec "$root/.venv/bin/vllm-toy" demo "$@"
