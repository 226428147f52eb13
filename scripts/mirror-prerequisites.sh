#!/bin/sh
# The mirror's tests need an S3 server. This installs SeaweedFS from conda-forge into the given folder, or prints how.
# It never fails: the tests that need the server skip without it, and say why.
set -u
prefix=$1

has() { command -v "$1" >/dev/null 2>&1; }

if [ -x "$prefix/bin/weed" ] || has weed; then
    exit 0
fi
for tool in micromamba mamba conda; do
    if has "$tool"; then
        "$tool" create --yes --quiet --prefix "$PWD/$prefix" --override-channels --channel conda-forge seaweedfs && exit 0
    fi
done

echo "The S3 tests need SeaweedFS. Put its 'weed' on the PATH, or install micromamba and run make again." >&2
