#!/bin/sh
# Usage: [DESTDIR=FOLDER] install.sh [--remove] BUILD PREFIX
# Installs a finished build, or removes the files that it would install. CMake's own manifest is no guide to
# those: it lists only the latest installation, wherever that went.
set -eu
remove=false
if [ "$1" = --remove ]; then
    remove=true
    shift
fi
build=$1
case $2 in
/* | '') prefix=${2:-/} ;;
\~/*) prefix=$HOME/${2#*/} ;; # not every shell expands PREFIX=~/.local
*) prefix=$PWD/$2 ;;
esac

if $remove; then
    copy=$(mktemp -d)
    trap 'rm -rf "$copy"' EXIT
    DESTDIR='' cmake --install "$build" --prefix "$copy" >/dev/null
    (cd "$copy" && find . -depth -mindepth 1 -printf '%y %P\n') | while read -r kind name; do
        path=${DESTDIR:-}$prefix/$name
        case $kind/$name/ in
        d*/sluice/*) [ ! -d "$path" ] || rmdir --ignore-fail-on-non-empty "$path" ;;
        d*) ;; # others may use it
        *) rm -fv "$path" ;;
        esac
    done
else
    umask 022
    cmake --install "$build" --prefix "$prefix"
fi

rm -f "$build/install_manifest.txt" # were it root's, the user could not install again
if [ -z "${DESTDIR:-}" ] && [ "$(id -u)" = 0 ]; then PATH=$PATH:/sbin ldconfig; fi
