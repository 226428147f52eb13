#!/bin/sh
# Builds the environment for `make test-verl`. verl needs an older transformers than the other tests do.
# Usage, from the repository's root: sh scripts/verl-test-env.sh [PYTHON] [FOLDER]
set -eu
python=${1:-python3}
folder=${2:-build/verl-env}

"$python" -m venv "$folder"
# torch goes first and is pinned, or verl's requirements would choose the newest CUDA build.
"$folder/bin/python" -m pip install --quiet "$(grep '^torch==' requirements-dev.txt)"
# verl imports fastapi and uvicorn, and counts on vLLM or SGLang to bring them.
"$folder/bin/python" -m pip install --quiet verl==0.9.1 fastapi uvicorn hypothesis pytest pytest-timeout --editable .
