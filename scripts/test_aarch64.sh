#!/usr/bin/env bash
# Cross-builds the CPU kernels for aarch64, and runs them against the reference under qemu-user.
# Any arguments then go to pytest. It needs Debian's g++-aarch64-linux-gnu and qemu-user, and
# installs nothing outside build/aarch64.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$PWD/.venv/bin/python
work=$PWD/build/aarch64
root=$work/root
version=$("$python" -c "import sys; print('{}.{}'.format(*sys.version_info))")

# Debian's Python for arm64, unpacked. apt gets lists of its own, and believes nothing is installed.
if [[ ! -e $work/unpacked ]]; then
  mkdir -p "$work"/apt/{lists,archives}/partial "$root"
  apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
    -o "Dir::State::Lists=$work/apt/lists" -o "Dir::Cache=$work/apt"
    -o Dir::State::status=/dev/null -o APT::Keep-Downloaded-Packages=true)
  "${apt[@]}" update
  "${apt[@]}" -y install --download-only --no-install-recommends \
    "python$version" "libpython$version-dev" libstdc++6
  for package in "$work"/apt/archives/*.deb; do
    dpkg --extract "$package" "$root"
  done
  "$python" -m pip install --quiet --disable-pip-version-check --target "$work/site" \
    --only-binary :all: --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    numpy ml_dtypes typer rich safetensors pytest hypothesis
  touch "$work/unpacked"
fi

# Tests start sys.executable, so that must be something that this machine can run.
cat >"$work/python" <<SCRIPT
#!/bin/sh
export PYTHONHOME=$root/usr PYTHONPATH=$work/site
exec qemu-aarch64 -L $root -0 $work/python $root/usr/bin/python$version "\$@"
SCRIPT
chmod +x "$work/python"

# The build asks this machine's own Python, which needs no emulator.
cmake -S . -B "$work/cmake" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CROSSCOMPILING_EMULATOR=env \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CXX_FLAGS="-idirafter $root/usr/include" \
  -DPython_EXECUTABLE="$python" -DPython_INCLUDE_DIR="$root/usr/include/python$version" \
  -Dnanobind_DIR="$("$python" -m nanobind --cmake_dir)" -DVOXCONV_CUDA=OFF -DVOXCONV_WERROR=ON
cmake --build "$work/cmake"
cp -r python/voxconv "$(dirname "$python")"/../lib/*/site-packages/voxconv-*.dist-info "$work/site"
cp "$work"/cmake/cpp/cpu/_cpu.*so "$work/site/voxconv/_cpu.so"

# Each of NEON's micro-kernels and transforms. The whole selftest would take many minutes here.
"$work/python" - <<'PYTHON'
import re, sys
from voxconv._tools.selftest import RIGHT, trials
wanted = r"(gemm|filters|depthwise|groups|2x2x2|4x4x4|2x2x1|norm)_neon|block|trilinear"
verdicts = {name: trial() for name, trial in trials("cpu").items() if re.search(wanted, name)}
for name, verdict in verdicts.items():
    print(f"{name:<40}", *verdict)
sys.exit("implicit_gemm_neon" not in verdicts or any(v.outcome != RIGHT for v in verdicts.values()))
PYTHON
if (($# > 0)); then
  "$work/python" -m pytest -q -p no:cacheprovider --backends=cpu "$@"
fi
