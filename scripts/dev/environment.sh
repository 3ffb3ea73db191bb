# Sourced by the other scripts: sets ROOT, and PYTHON to an interpreter that has the modules given as arguments.
# In order of preference: $DS_OVERLAY_PYTHON, .venv, the python3 on PATH if it has them all, a new .venv.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)

has_modules() {
    "$1" -c 'import importlib.util, sys; sys.exit(not all(map(importlib.util.find_spec, sys.argv[1:])))' \
        torch deepspeed "${@:2}" 2>/dev/null
}

install_venv() {
    echo "Installing the dependencies into $ROOT/.venv (first use only)" >&2
    [[ -x $PYTHON ]] || python3 -m venv "$ROOT/.venv"
    # The PyTorch release that the suite is run against, unless there is a GPU whose driver should decide.
    local torch=torch==2.13.0
    if command -v nvidia-smi >/dev/null || "$PYTHON" -c 'import torch' 2>/dev/null; then torch=torch; fi
    "$PYTHON" -m pip install --quiet "$torch" >&2
    DS_BUILD_OPS=0 "$PYTHON" -m pip install --quiet deepspeed==0.20.4 --editable "$ROOT[report,test,lint]" >&2
}

if [[ -n ${DS_OVERLAY_PYTHON:-} ]]; then
    PYTHON=$DS_OVERLAY_PYTHON
elif [[ ! -e $ROOT/.venv ]] && has_modules python3 "$@"; then
    PYTHON=python3
else
    PYTHON=$ROOT/.venv/bin/python
    has_modules "$PYTHON" "$@" || install_venv
fi
export PYTHONPATH=$ROOT${PYTHONPATH:+:$PYTHONPATH}

# Puts another release of DeepSpeed ahead of the installed one.
use_release() {
    local folder=$ROOT/build/releases/$1
    if [[ ! -d $folder/deepspeed ]]; then
        DS_BUILD_OPS=0 "$PYTHON" -m pip install --quiet --no-deps --target "$folder" "deepspeed==$1" >&2
    fi
    export PYTHONPATH=$folder:$PYTHONPATH
}
