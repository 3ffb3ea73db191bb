#!/usr/bin/env bash
# Usage: scripts/compare.sh [the arguments of `ds_overlay compare`; see --help]
set -euo pipefail

source "$(dirname "$0")/dev/environment.sh" transformers
exec "$PYTHON" -m deepspeed_overlay compare "$@"
