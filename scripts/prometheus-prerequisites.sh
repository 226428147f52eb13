#!/bin/sh
# The tests of the metrics need prometheus and promtool. Where they are missing and apt is not, this unpacks the
# system's package into the given folder: installing it would start a server. It never fails: tests that lack a program
# skip, and say why.
set -u

folder=$1
PATH="$PATH:$folder/usr/bin"

has() { command -v "$1" >/dev/null 2>&1; }
is_ready() { has prometheus && has promtool; }

unpack() (
    mkdir -p "$folder" && cd "$folder" && apt-get download prometheus || exit 1
    apt-get download promtool 2>/dev/null # a package of its own in later releases
    for package in ./*.deb; do dpkg-deb --extract "$package" . && rm "$package"; done
)

is_ready && exit 0
if has apt-get; then
    unpack || { [ "$(id -u)" = 0 ] && apt-get update && unpack; }
fi
is_ready || echo "Put prometheus and promtool on the PATH, from your package manager or prometheus.io." >&2
