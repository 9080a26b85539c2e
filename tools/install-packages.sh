#!/bin/sh
# Usage: install-packages.sh PACKAGE...
# Installs those of the named Debian or Ubuntu packages that are missing, and is silent when none is.
set -eu

if ! command -v dpkg-query >/dev/null || ! command -v apt-get >/dev/null; then
    echo "This is not Debian or Ubuntu, so nothing is installed for you. If a later step fails," >&2
    echo "install your system's equivalents of: $*" >&2
    exit 0
fi

missing=
for package in "$@"; do
    case $(dpkg-query --show --showformat='${db:Status-Status}\n' "$package" 2>/dev/null) in
    installed*) ;;
    *) missing="$missing $package" ;;
    esac
done
[ -n "$missing" ] || exit 0

if [ "$(id -u)" = 0 ]; then
    as_root=
elif command -v sudo >/dev/null; then
    as_root=sudo
else
    echo "Packages are missing, and there is no sudo. As root, run: apt-get install$missing" >&2
    exit 1
fi

echo "Installing missing packages${as_root:+ through sudo}:$missing" >&2
# One broken third-party source fails the update, though the packages may still be had.
$as_root apt-get -qq update || echo "apt-get update failed; trying with the lists at hand." >&2
# shellcheck disable=SC2086 # $missing is a list of words
$as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq install --yes --no-install-recommends $missing
