#!/usr/bin/env bash
# Installs voxconv from a wheel, an sdist and a git URL, and once without CUDA, each into a clean
# environment outside the checkout, and runs it there. The git URL installs the last commit.
set -euo pipefail

repository=$(cd "$(dirname "$0")/.." && pwd)
python=$repository/.venv/bin/python
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
cp "$repository/examples/quickstart.py" .

# Only the compilers that come with a plain system, so that a CUDA toolkit cannot hide a gap.
mkdir tools
for tool in c++ g++ cc gcc as ld ar ranlib strip make git sh uname env; do
  ln -s "$(command -v "$tool")" tools/
done
plain() { PATH=$work/tools "$@"; }

# try NAME BACKENDS PIP_ARGUMENTS...
try() {
  local name=$1 backends=$2
  shift 2
  echo "== $name"
  "$python" -m venv "$name"
  plain "$name/bin/python" -m pip install --quiet --disable-pip-version-check --no-cache-dir "$@"
  "$name/bin/voxconv" info
  "$name/bin/voxconv" selftest
  "$name/bin/python" quickstart.py
  "$name/bin/python" - "$backends" <<'PYTHON'
import pathlib, sys, voxconv
found = [name for name in voxconv.available_backends() if name != "cuda"]
assert found == sys.argv[1].split(), found
package = pathlib.Path(voxconv.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").exists() and (package / "_cpu.pyi").exists()
assert (package / "_backends/webgpu/tiled.wgsl").exists()
assert not (package / "_testing").exists()
PYTHON
  if [[ $backends == *emulator* ]]; then
    "$name/bin/voxconv" pitfalls | grep -c -e '77 98 61' -e '-23 -3 -41' -e '105 120 116'
  fi
}

plain "$python" -m build --quiet --sdist --outdir dist "$repository"
plain "$python" -m build --quiet --wheel --outdir dist "$repository"
wheel=$(echo dist/*.whl)
size=$(stat --format %s "$wheel")
echo "the wheel has $size bytes"
((size < 40000000))

try wheel "cpu emulator" "$wheel"
try sdist "cpu emulator" dist/*.tar.gz
try git "cpu emulator" "git+file://$repository"
try without-cuda "cpu" dist/*.tar.gz --config-settings cmake.define.VOXCONV_CUDA=OFF
echo "every package installs and runs"
