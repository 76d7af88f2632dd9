#!/usr/bin/env bash
# Builds what the Gaudi bed adds to .venv-0.26, in .venv-gaudi. Run from the checkout's root by
# scripts/gaudi_bed.sh, which holds the lock. Each part is redone only when its inputs change.
set -euo pipefail
base=$PWD/.venv-0.26
bed=$PWD/.venv-gaudi
here=tests/beds/gaudi
release=0.26.0
upstream=https://github.com/vllm-project/vllm-gaudi/archive/refs/tags/v$release.tar.gz

fail() {
  echo "gaudi_bed.sh: $1" >&2
  exit 2
}

is_current() { # NAME STAMP
  [[ -f $bed/$1.stamp && $(<"$bed/$1.stamp") == "$2" ]]
}

# Building writes into the source tree, so it gets a copy.
copy_source() { # SOURCE DIRECTORY
  local archive=$1
  mkdir -p "$2"
  if [[ -d $1 ]]; then
    cp -R "$1/." "$2"
    return
  fi
  if [[ $1 == *://* ]]; then
    archive=$2.tar
    curl --fail --silent --location --connect-timeout 20 --output "$archive" "$1" ||
      fail "cannot download $1; VLLM_GAUDI_SOURCE can name an archive or a directory instead."
  fi
  tar -xf "$archive" -C "$2" --strip-components 1 2>/dev/null ||
    fail "$1 is neither a directory nor a tar archive; check VLLM_GAUDI_SOURCE."
}

install_packages() { # SOURCE
  "$base/bin/python" -c 'import sys; sys.exit(sys.version_info >= (3, 13))' ||
    fail "vllm-gaudi needs Python 3.11 or 3.12; remove .venv-0.26 and name one in PYTHON."
  rm -rf "$bed/work"
  copy_source "$1" "$bed/work/source"
  [[ -d $bed/work/source/vllm_gaudi ]] || fail "$1 is not vllm-gaudi's source."
  echo "Installing vllm-gaudi into .venv-gaudi (once) ..." >&2
  local uv
  uv=$(command -v uv || echo "$base/bin/uv")
  # An archive has no git history to take the version from.
  SETUPTOOLS_SCM_PRETEND_VERSION=$release "$uv" pip install --quiet --python "$base/bin/python" \
    --target "$bed/work/packages" --no-deps --compile-bytecode \
    -r requirements/gaudi-bed.txt "$bed/work/source" ||
    fail "installing vllm-gaudi from $1 failed."
  cp -R "$here"/metadata/* "$bed/work/packages"
  rm -rf "$bed/packages"
  mv "$bed/work/packages" "$bed/packages"
  rm -rf "$bed/work"
}

build_device() {
  local compiler=${CXX:-c++} torch
  command -v "$compiler" >/dev/null || fail "the bed needs a C++ compiler; CXX can name it."
  echo "Building the emulated device (once) ..." >&2
  torch=$(echo "$base"/lib/python3*/site-packages/torch)
  "$compiler" -std=c++17 -O1 -shared -fPIC -isystem "$torch/include" "$here/device/device.cpp" \
    -L "$torch/lib" -lc10 -ltorch_cpu -o "$bed/device.new" ||
    fail "building the emulated device failed."
  mv "$bed/device.new" "$bed/device.so"
}

PYTHON=${PYTHON:-python3.12 python3.11 python3} scripts/set_up.sh .venv-0.26 requirements/vllm-0.26.txt

# With the variable unset, whichever source was installed stays.
source=${VLLM_GAUDI_SOURCE:-$(cat "$bed/source" 2>/dev/null || echo "$upstream")}
stamp=$(echo "$source"; cat "$base/pyvenv.cfg" requirements/gaudi-bed.txt "$here"/metadata/*/*)
if ! is_current packages "$stamp"; then
  install_packages "$source"
  echo "$source" >"$bed/source"
  echo "$stamp" >"$bed/packages.stamp"
fi

stamp=$(cat requirements/vllm-0.26.txt "$here"/device/* | cksum)
if ! is_current device "$stamp"; then
  build_device
  echo "$stamp" >"$bed/device.stamp"
fi
