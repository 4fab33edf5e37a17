#!/usr/bin/env bash
# Install the last commit outside the checkout, from a wheel and from a git URL, and use it. Arguments are Python
# versions; the default is the oldest and the newest that are supported.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH PYTHONDONTWRITEBYTECODE

find_python() {
  local candidate
  for candidate in "python$1" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$1".*/bin/python; do
    if "$candidate" -c 'import ensurepip' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  if ! command -v micromamba >/dev/null; then
    echo "error: found no Python $1. Put python$1 on PATH, or install pyenv's, or micromamba to fetch one." >&2
    return 2
  fi
  micromamba create --quiet --yes --prefix "$work/python$1" -c conda-forge "python=$1" pip >&2
  echo "$work/python$1/bin/python"
}

build_wheel() {
  "$1" -m venv builder
  builder/bin/pip install --quiet build
  builder/bin/python -m build --outdir dist source >build.log 2>&1 || { cat build.log; exit 1; } # by way of the sdist
}

git clone --quiet "$root" source
[ $# -gt 0 ] || set -- 3.10 3.13
for version in "$@"; do
  python=$(find_python "$version")
  "$python" -m venv "$version"
  # A build compiles every kernel, so the first version alone takes the git URL, and the others share a wheel.
  if [ "$version" = "$1" ]; then
    way="a git URL" requirement="paddle-post[cpu] @ git+file://localhost$work/source" # older pips need a host
  else
    [ -d dist ] || build_wheel "$python"
    way="a wheel" requirement="$(echo dist/*.whl)[cpu]"
  fi
  "$version/bin/pip" --quiet install --no-compile "$requirement"
  "$version/bin/python" "$root/tools/use_installed.py" source
  echo "Python $version, from $way: trains, resumes and converts."
  rm -rf "$version"
done
