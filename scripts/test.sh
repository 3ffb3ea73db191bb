#!/usr/bin/env bash
# Usage: scripts/test.sh [--quick] [--route overlay|patches] [--release VERSION] [--launcher RANKS] [pytest options]
#   --quick           run only the tests in tests/quick.txt, which take about a minute
#   --route patches   test a copy of DeepSpeed with the patch series applied, in place of the overlay
#   --release VERSION test the overlay on that release of DeepSpeed, which is installed into build/
#   --launcher RANKS  run `deepspeed tests/unit` on that many local ranks, in place of pytest
set -euo pipefail

fail() { echo "test.sh: $1" >&2; exit 2; }

quick= route=overlay ranks= release=
while (($#)); do
    case $1 in
        --quick) quick=yes; shift; continue ;;
        --route) route=${2:-}; [[ $route =~ ^(overlay|patches)$ ]] || fail "--route takes overlay or patches" ;;
        --release) release=${2:-}; [[ $release =~ ^[0-9]+(\.[0-9]+){2}$ ]] || fail "--release takes a version" ;;
        --launcher) ranks=${2:-}; [[ $ranks =~ ^[1-9][0-9]*$ ]] || fail "--launcher takes a number of ranks" ;;
        -h | --help) sed -n '2,6s/^# //p' "$0"; exit ;;
        *) break ;;
    esac
    shift 2
done

[[ -z $release || $route == overlay ]] || fail "the patch series is for one release only"
[[ -z $quick || -z $ranks ]] || fail "--launcher runs all of tests/unit, so it can't be --quick"

source "$(dirname "$0")/dev/environment.sh" pytest transformers peft trl ijson matplotlib
cd "$ROOT"
unset DS_OVERLAY
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

if [[ $route == patches ]]; then
    # The source archive, if it has been downloaded. The installed package has the same files, with no network.
    origin=--installed
    if compgen -G 'build/deepspeed-*.tar.gz' >/dev/null; then origin=; fi
    "$PYTHON" -m scripts.dev.patches checkout $origin "$scratch/tree"
    mkdir "$scratch/path" && mv "$scratch/tree/deepspeed" "$scratch/path"
    "$PYTHON" -m compileall -qq "$scratch/path"  # or PYTHONDONTWRITEBYTECODE has every process compile it
    export PYTHONPATH=$scratch/path:$PYTHONPATH
fi

if [[ -n $release ]]; then use_release "$release"; fi

if [[ -n $ranks ]]; then
    echo "localhost slots=$ranks" >"$scratch/hostfile"
    "$PYTHON" -m deepspeed.launcher.runner --hostfile "$scratch/hostfile" --no_ssh_check --master_addr 127.0.0.1 \
        --master_port "${MASTER_PORT:-29500}" tests/unit "$@"
else
    "$PYTHON" -m pytest ${quick:+@tests/quick.txt} "$@"
fi
