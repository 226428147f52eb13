#!/bin/sh
# The install step of node/Dockerfile. It adds p2psync to the image's own Python, and leaves no tool behind.
# Usage: sh scripts/install-in-image.sh [EXTRAS] [TORCH_BACKEND]
set -eu
extras=${1:-}
torch_backend=${2:-}
source=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
export DEBIAN_FRONTEND=noninteractive

system_packages() { dpkg-query --show --showformat '${binary:Package}\n' | sort; }

# For fastecdsa, which libp2p depends on.
system_packages >"$work/before"
apt-get update
apt-get install --yes --no-install-recommends --no-upgrade gcc libc6-dev libgmp-dev

# uv, because vLLM's image names a newer NCCL than torch's own in $UV_OVERRIDE, and pip would undo that.
python3 -m pip install --no-cache-dir --target "$work/tools" packaging==26.4 uv==0.13.15
PYTHONPATH="$work/tools" python3 "$source/scripts/installed_constraints.py" >"$work/constraints.txt"
"$work/tools/bin/uv" pip install --python "$(command -v python3)" --break-system-packages --no-cache --compile-bytecode \
    --constraints "$work/constraints.txt" ${torch_backend:+--torch-backend "$torch_backend"} "$source${extras:+[$extras]}"

# Only what came above: vLLM needs its own compiler while it runs.
system_packages | comm -13 "$work/before" - | xargs --no-run-if-empty apt-get purge --yes
rm -rf "$work" /var/lib/apt/lists/*
p2psync --version
