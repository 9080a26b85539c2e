#!/bin/bash
# Usage: try-in-minimal-root.sh PACKAGES [STEP...]
# Does what a new user would, each time in a new minimal Debian root, and checks that the demo answers and is served.
# PACKAGES is the folder that `make package` filled. The steps, by default all of them:
#
#   deb      dpkg installs the program with no other package; then apt installs the libraries, for the example
#   tarball  it is unpacked, and run where it lies
#   clone    with only git and make: git clone of the last commit, make demo, make install
#   tests    the same clone, then make test
#
# It needs root and a Debian host, whose release, apt sources, name servers and certificates the roots use.
set -euo pipefail
repo=$(realpath "$(dirname "$0")/..")
packages=$(realpath "$1")
shift
[ $# -gt 0 ] || set -- deb tarball clone tests

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

# shellcheck disable=SC1091
read -r system release < <(. /etc/os-release && echo "$ID $VERSION_CODENAME")
[[ $system == debian && $EUID == 0 ]] || fail "this needs root, on Debian"
# shellcheck disable=SC2016 # apt expands these
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' "Codename: $release" | sed -n 1p)
[ -n "$mirror" ] || fail "apt knows no source for $release; run apt-get update"

work=$(mktemp -d -p /var/tmp)
root=$work/root
server=
trap '[ -z "$server" ] || kill -KILL "$server"; rm -rf --one-file-system "$work"' EXIT

# Becomes a shell command in the root. Its mounts and processes are its own, and end with it.
enter() {
    # shellcheck disable=SC2016
    exec unshare --mount --pid --fork --kill-child sh -ec '
        mount -t proc proc "$1/proc"
        mount --rbind /dev "$1/dev"
        exec chroot "$1" env -i HOME=/root LANG=C.UTF-8 PATH=/usr/local/bin:/usr/sbin:/usr/bin JOBS="$3" \
            PIP_CERT=/etc/host-certificates.crt bash -ec "cd; $2"' - "$root" "$1" "${JOBS:-$(nproc)}"
}

inside() {
    echo "# $1" >&2
    (enter "$1")
}

new_root() {
    rm -rf --one-file-system "$root"
    cp -a "$work/minimal" "$root"
    cp -r "$packages" "$root/root/packages"
}

QUESTION="What is the capital of France?"

expect_answer() {
    [[ $1 == *"The capital of France is Paris."* ]] || fail "the answer was: $1"
}

# try_program PROGRAM: it must find the demo model by itself. The root shares the host's network, and curl.
try_program() {
    local url='' reply
    expect_answer "$(inside "$1 run --temp 0 -p '$QUESTION'")"
    : >"$work/server.log"
    (enter "exec $1 serve --port 0") 2>"$work/server.log" &
    server=$!
    for _ in {1..600}; do
        if grep -q '^sluice: serving' "$work/server.log"; then
            url=$(sed -n 's/^sluice: listening on \(http[^ ]*\).*/\1/p' "$work/server.log")
            break
        fi
        sleep 0.1
    done
    [ -n "$url" ] || fail "the server did not start: $(cat "$work/server.log")"
    reply=$(curl --silent --show-error --noproxy '*' "$url/v1/chat/completions" --header 'Content-Type: application/json' \
        --data "{\"model\": \"demo\", \"temperature\": 0, \"messages\": [{\"role\": \"user\", \"content\": \"$QUESTION\"}]}")
    expect_answer "$reply"
    kill -KILL "$server" # unshare passes on no gentler signal
    wait "$server" 2>/dev/null || true
    server=
}

INSTALL="DEBIAN_FRONTEND=noninteractive apt-get -qq install --yes --no-install-recommends"

step_deb() {
    new_root
    inside "dpkg --install packages/sluice_*.deb"
    try_program sluice
    inside "apt-get -qq update; $INSTALL ./packages/libsluice*.deb gcc libc6-dev pkgconf >/dev/null"
    # shellcheck disable=SC2016
    inside 'cc /usr/share/doc/libsluice-dev/examples/reply.c $(pkg-config --cflags --libs sluice) -o reply'
    expect_answer "$(inside "./reply /usr/share/sluice/demo.gguf '$QUESTION'")"
    inside "apt-get -qq purge --yes '*sluice*' >/dev/null"
    [ -z "$(find "$root/usr" -name '*sluice*')" ] || fail "purging left files behind"
}

step_tarball() {
    new_root
    inside "tar -xf packages/sluice-*.tar.gz -C /opt"
    try_program "/opt/sluice-*/bin/sluice"
}

clone() {
    [ ! -d "$root/root/sluice" ] || return 0
    new_root
    git init --quiet --bare --initial-branch=main "$root/srv/sluice.git"
    git -C "$repo" push --quiet "$root/srv/sluice.git" HEAD:refs/heads/main
    inside "apt-get -qq update; $INSTALL git make >/dev/null; git clone --quiet file:///srv/sluice.git"
}

step_clone() {
    clone
    inside "cd sluice; make demo" >"$work/demo.log" || fail "make demo: $(tail -n 30 "$work/demo.log")"
    expect_answer "$(tail -n 3 "$work/demo.log")"
    inside "cd sluice; make install >/dev/null; cd; mv sluice out-of-sight"
    try_program sluice
    inside "mv out-of-sight sluice; cd sluice; make uninstall >/dev/null"
    [ -z "$(find "$root/usr" -name '*sluice*')" ] || fail "make uninstall left files behind"
}

step_tests() {
    clone
    inside "cd sluice; make test"
}

for step; do declare -F "step_$step" >/dev/null || fail "there is no step called $step"; done

echo "Making a minimal root of Debian $release" >&2
unshare --mount debootstrap --variant=minbase "$release" "$work/minimal" "$mirror" >"$work/debootstrap.log" ||
    fail "debootstrap: $(tail "$work/debootstrap.log")"
cp /etc/hosts /etc/resolv.conf "$work/minimal/etc"
cp /etc/ssl/certs/ca-certificates.crt "$work/minimal/etc/host-certificates.crt"
{ apt-config dump | grep -iE '^Acquire::https?::' || true; } >"$work/minimal/etc/apt/apt.conf.d/host"
printf '#!/bin/sh\nexit 101\n' | install /dev/stdin "$work/minimal/usr/sbin/policy-rc.d" # packages start no service

for step; do
    "step_$step"
    echo "PASSED: $step"
done
