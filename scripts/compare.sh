#!/usr/bin/env bash
# Usage: scripts/compare.sh [--model NAME_OR_FOLDER] [--config FILE] [--ranks N]
set -euo pipefail

source "$(dirname "$0")/environment.sh" transformers
export PYTHONPATH=$ROOT/scripts:$PYTHONPATH
exec "$PYTHON" -m comparison "$@"
