#!/usr/bin/env bash
# Makes a virtual environment with pinned packages, and this checkout installed in it.
# Usage: scripts/set_up.sh [DIRECTORY [REQUIREMENTS]]. $PYTHON picks the interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${1:-.venv}
requirements=${2:-requirements/dev.txt}

stamp=$(pwd; cat "$requirements" pyproject.toml)
[[ -f $venv/installed && $(<"$venv/installed") == "$stamp" ]] && exit 0

if [[ ! -x $venv/bin/python ]]; then
  for python in ${PYTHON:-python3 python3.13 python3.12 python3.11} ""; do
    [[ -n $python ]] || { echo "vllm_toy needs Python 3.11 or later; PYTHON can name it." >&2; exit 2; }
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
  done
  "$python" -m venv "$venv"
fi
if ! uv=$(command -v uv); then
  "$venv/bin/python" -m pip install --quiet --disable-pip-version-check uv==0.13.15
  uv=$venv/bin/uv
fi
echo "Installing vLLM and torch into $venv (about 9 GB, once) ..." >&2
"$uv" pip install --quiet --python "$venv/bin/python" --compile-bytecode -r "$requirements" -e .
echo "$stamp" >"$venv/installed"
