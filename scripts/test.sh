#!/usr/bin/env bash
# Sets everything up and runs pytest, which gets the arguments.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/set_up.sh
exec .venv/bin/python -m pytest "$@"
