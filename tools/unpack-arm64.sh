#!/bin/sh
# Usage: unpack-arm64.sh FOLDER PACKAGE...
# Unpacks Debian's arm64 packages, and all that they depend on, into a sysroot at FOLDER. They come from this
# machine's apt sources, but apt is given a state of its own: nothing is installed, and root is not needed.
set -eu
root=$(realpath -m "$1")
shift
[ "$(cat "$root/unpacked" 2>/dev/null)" != "$*" ] || exit 0

state=$(mktemp -d)
trap 'rm -rf "$state"' EXIT
mkdir -p "$root" "$state/lists/partial" "$state/archives/partial" "$state/no-hooks"
touch "$state/status"
# The machine's settings, such as a proxy, without its hooks, which would act on its own state.
apt-config dump | grep -iE '^Acquire::' >"$state/settings"
cat >>"$state/settings" <<END
Dir::Etc::Parts "$state/no-hooks";
Dir::State "$state";
Dir::State::status "$state/status";
Dir::Cache "$state";
APT::Architecture "arm64";
APT::Architectures { "arm64"; };
APT::Sandbox::User "$(id -un)";
END
export APT_CONFIG="$state/settings"

echo "Unpacking arm64 packages into $root" >&2
apt-get -qq update || echo "apt-get update failed; trying with the lists at hand." >&2
apt-get -qq install --download-only --yes --no-install-recommends "$@"
for package in "$state"/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done

# An absolute link would lead out of the sysroot.
find "$root" -type l -lname '/*' | while read -r link; do
    ln -sfnr "$root$(readlink "$link")" "$link"
done
[ -e "$root/lib" ] || ln -s usr/lib "$root/lib" # where packages assume a merged /usr
echo "$*" >"$root/unpacked"
