#!/bin/bash
# Usage: [RELEASES="bookworm trixie"] try-in-minimal-root.sh PACKAGES [STEP...]
# Does what a new user would, each time in a new minimal Debian root, and checks that the demo answers and is served.
# PACKAGES is the folder that `make package` filled. The steps, by default all of them:
#
#   deb      apt installs the program; then the libraries, for the example
#   tarball  it is unpacked, and run where it lies
#   clone    with only git and make: git clone of the last commit, make demo, make install
#   tests    the same clone, then make test. It is by far the longest step, so only the last release runs it
#
# The releases are Debian 12 and 13, less any that is older than the host, whose packages could not run there.
# It needs root and a Debian host, whose mirror, name servers and certificates the roots use.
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
read -r system host < <(. /etc/os-release && echo "$ID $VERSION_CODENAME")
[[ $system == debian && $EUID == 0 ]] || fail "this needs root, on Debian"
# shellcheck disable=SC2016 # apt expands these
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' "Codename: $host" | sed -n 1p)
[ -n "$mirror" ] || fail "apt knows no source for $host; run apt-get update"
if [[ $host == bookworm ]]; then : "${RELEASES:=bookworm trixie}"; else : "${RELEASES:=$host}"; fi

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

# Some versions of json-c refuse the first form. Both must reach the model as the same number of tokens.
NOT_ASCII="café, 東京 and 😀"
NOT_ASCII_ESCAPED='caf\u00e9, \u6771\u4eac and \ud83d\ude00'

expect_answer() {
    [[ $1 == *"The capital of France is Paris."* ]] || fail "the answer was: $1"
}

chat_body() {
    printf '{"temperature": 0, "max_tokens": 100, "messages": [{"role": "user", "content": "%s"}]}' "$1"
}

prompt_tokens() {
    sed -n 's/.*"prompt_tokens": *\([0-9]*\).*/\1/p' <<<"$1"
}

# post URL JSON
post() {
    curl --silent --show-error --noproxy '*' "$1" --header 'Content-Type: application/json' --data "$2"
}

# try_program PROGRAM: it must find the demo model by itself. The root shares the host's network, and curl.
try_program() {
    local url='' reply escaped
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
    expect_answer "$(post "$url/v1/chat/completions" "$(chat_body "$QUESTION")")"
    reply=$(post "$url/v1/chat/completions" "$(chat_body "$NOT_ASCII")")
    escaped=$(post "$url/v1/chat/completions" "$(chat_body "$NOT_ASCII_ESCAPED")")
    [[ -n $(prompt_tokens "$reply") && $(prompt_tokens "$reply") == "$(prompt_tokens "$escaped")" ]] ||
        fail "text that is not ASCII got $reply, and its escaped form $escaped"
    kill -KILL "$server" # unshare passes on no gentler signal
    wait "$server" 2>/dev/null || true
    server=
}

INSTALL="DEBIAN_FRONTEND=noninteractive apt-get -qq install --yes --no-install-recommends"

step_deb() {
    new_root
    inside "$INSTALL ./packages/sluice_*.deb >/dev/null"
    try_program sluice
    inside "$INSTALL ./packages/libsluice*.deb gcc libc6-dev pkgconf >/dev/null"
    # shellcheck disable=SC2016
    inside 'cc /usr/share/doc/libsluice-dev/examples/reply.c $(pkg-config --cflags --libs sluice) -o reply'
    expect_answer "$(inside "./reply /usr/share/sluice/demo.gguf '$QUESTION'")"
    inside "apt-get -qq purge --yes '*sluice*' >/dev/null"
    [ -z "$(find "$root/usr" -name '*sluice*')" ] || fail "purging left files behind"
}

step_tarball() {
    new_root
    inside "$INSTALL libgnutls30 >/dev/null; tar -xf packages/sluice-*.tar.gz -C /opt"
    try_program "/opt/sluice-*/bin/sluice"
}

clone() {
    [ ! -d "$root/root/sluice" ] || return 0
    new_root
    git init --quiet --bare --initial-branch=main "$root/srv/sluice.git"
    git -C "$repo" push --quiet "$root/srv/sluice.git" HEAD:refs/heads/main
    inside "$INSTALL git make >/dev/null; git clone --quiet file:///srv/sluice.git"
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

make_minimal_root() {
    echo "Making a minimal root of Debian $1" >&2
    rm -rf --one-file-system "$root" "$work/minimal"
    unshare --mount debootstrap --variant=minbase "$1" "$root" "$mirror" >"$work/debootstrap.log" ||
        fail "debootstrap: $(tail "$work/debootstrap.log")"
    cp /etc/hosts /etc/resolv.conf "$root/etc"
    cp /etc/ssl/certs/ca-certificates.crt "$root/etc/host-certificates.crt"
    { apt-config dump | grep -iE '^Acquire::https?::' || true; } >"$root/etc/apt/apt.conf.d/host"
    echo force-unsafe-io >"$root/etc/dpkg/dpkg.cfg.d/no-sync" # nothing here has to survive a power cut
    printf '#!/bin/sh\nexit 101\n' | install /dev/stdin "$root/usr/sbin/policy-rc.d" # packages start no service
    inside "apt-get -qq update; apt-get clean"
    mv "$root" "$work/minimal"
}

for release in $RELEASES; do
    make_minimal_root "$release"
    for step; do
        if [[ $step == tests && $release != "${RELEASES##* }" ]]; then
            echo "SKIPPED on $release: tests"
            continue
        fi
        "step_$step"
        echo "PASSED on $release: $step"
    done
done
