#!/bin/sh
# Test hosts in network namespaces need iproute2, nftables and ethtool. This installs them where it may, and otherwise
# prints the command that does. It never fails: the tests that lack something skip, and say why.
set -u

has() { command -v "$1" >/dev/null 2>&1; }
is_ready() { has ip && has tc && has nft && has ethtool; }

# Only root on Linux can make namespaces, so for anyone else there is nothing to install.
[ "$(uname)" = Linux ] && [ "$(id -u)" = 0 ] || exit 0
is_ready && exit 0

if has apt-get; then
    install="apt-get update && apt-get install -y iproute2 nftables ethtool"
elif has dnf; then
    install="dnf install -y iproute iproute-tc nftables ethtool"
elif has pacman; then
    install="pacman -S --needed --noconfirm iproute2 nftables ethtool"
elif has zypper; then
    install="zypper install -y iproute2 nftables ethtool"
else
    echo "Install iproute2, nftables and ethtool, then run make again." >&2
    exit 0
fi

sh -c "$install"
is_ready && exit 0

echo "Test hosts need iproute2, nftables and ethtool. Run this, then make again:" >&2
echo "    sh -c '$install'" >&2
