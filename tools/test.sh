#!/usr/bin/env bash
# Install, with the oracles, then run the tests. Arguments go to pytest; --quick runs the tier for use while editing.
set -euo pipefail
cd "$(dirname "$0")/.."
. tools/environment.sh
ensure_environment cpu,test 11
exec python -m pytest -q -n auto --maxprocesses 6 --dist loadfile --no-loadscope-reorder "$@"
