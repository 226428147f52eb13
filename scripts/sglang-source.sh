#!/bin/sh
# SGLang needs CUDA to run, so its integration is checked against its source. This unpacks a release into a folder.
# It never fails: the tests that need the source skip without it, and say why.
set -u
python=$1
folder=$2
release=$3

[ -d "$folder/sglang" ] && exit 0
# Nothing compiled is loaded, so one platform's wheel serves on all.
"$python" -m pip install --quiet --no-deps --no-compile --only-binary :all: \
    --platform manylinux_2_34_x86_64 --python-version 3.11 --target "$folder" "sglang==$release" ||
    echo "SGLang's source could not be downloaded. Set SGLANG_SOURCE to its package folder." >&2
