#!/usr/bin/env bash
# Sets up Python if need be, then runs suites of experiments (sweep.py) or the tests. See: bash run_all.sh --help
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
requirements=$root/requirements.txt

suffices() {
    "$1" -m pip install --isolated --dry-run --no-index --disable-pip-version-check -r "$requirements" 2>/dev/null |
        awk '/^Would install/ { missing = 1 } END { exit missing }'
}

active=${PYTHON:-python3}
if ! "$active" -c 'import sys; sys.exit(sys.version_info < (3, 12))'; then
    echo "error: Python 3.12 or newer is needed. Install it, or name it: PYTHON=python3.14 bash run_all.sh" >&2
    exit 1
fi

if [[ ${1:-} == -h || ${1:-} == --help ]]; then
    exec "$active" "$root/sweep.py" --help # it needs no packages
fi

python=$root/.venv/bin/python
if [[ -z ${PYTHON:-}${VIRTUAL_ENV:-} ]] && cmp -s "$requirements" "$root/.venv/installed.txt"; then
    : # set up by an earlier call
elif suffices "$active"; then
    python=$active
elif ! cmp -s "$requirements" "$root/.venv/installed.txt"; then
    echo "installing requirements.txt into $root/.venv" >&2
    if ! "$active" -m venv "$root/.venv"; then
        echo "error: this Python cannot make a virtual environment. Install into it instead, then run this again:" >&2
        echo "  $active -m pip install -r $(printf %q "$requirements")" >&2
        exit 1
    fi
    "$python" -m pip install --disable-pip-version-check -r "$requirements" >&2
    cp "$requirements" "$root/.venv/installed.txt"
fi

if [[ ${1:-} == test ]]; then
    cd "$root"
    exec "$python" -m pytest "${@:2}"
fi
exec "$python" "$root/sweep.py" "$@"
