#!/usr/bin/env bash
# Install, then train a small model on the example preferences. Arguments override the settings.
set -euo pipefail
cd "$(dirname "$0")/.."
. tools/environment.sh
ensure_environment cpu 10
exec python llm/run_dpo.py configs/quickstart.json "$@"
