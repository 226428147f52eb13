#!/bin/sh
# libp2p depends on fastecdsa, which pip builds from C against GMP. This installs what that needs where it may,
# and otherwise prints the command that does.
set -eu
python=${1:-python3}

if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "p2psync needs Python 3.11 or later. Name one like this: make PYTHON=python3.12" >&2
    exit 1
fi

is_ready() {
    include=$("$python" -c 'import sysconfig; print(sysconfig.get_paths()["include"])')
    "$python" -c 'import ensurepip' 2>/dev/null &&
        printf '#include <Python.h>\n#include <gmp.h>\n' |
        "${CC:-cc}" -E -I"$include" -I/opt/homebrew/include -I/usr/local/include - >/dev/null 2>&1
}
is_ready && exit 0

has() { command -v "$1" >/dev/null 2>&1; }
as_root=sudo
if has apt-get; then
    install="apt-get update && apt-get install -y gcc libc6-dev libgmp-dev python3-dev python3-venv"
elif has dnf; then
    install="dnf install -y gcc gmp-devel python3-devel"
elif has pacman; then
    install="pacman -S --needed --noconfirm gcc gmp"
elif has zypper; then
    install="zypper install -y gcc gmp-devel python3-devel"
elif has brew; then
    install="brew install gmp" as_root=
else
    echo "Install a C compiler, the GMP headers and the Python headers, then run make again." >&2
    exit 1
fi

if [ -z "$as_root" ] || [ "$(id -u)" = 0 ]; then
    sh -c "$install" || true
elif has sudo && sudo -n true 2>/dev/null; then
    sudo -n sh -c "$install" || true
fi
is_ready && exit 0

echo "p2psync needs a C compiler, the GMP headers and the Python headers. Run this, then make again:" >&2
echo "    ${as_root:+$as_root }sh -c '$install'" >&2
exit 1
