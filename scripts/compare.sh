#!/usr/bin/env bash
# Usage: scripts/compare.sh [--model NAME_OR_FOLDER] [--config FILE] [--ranks N]
set -euo pipefail

source "$(dirname "$0")/dev/environment.sh" transformers
exec "$PYTHON" -m deepspeed_overlay.compare "$@"
