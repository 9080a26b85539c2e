#!/bin/sh
# Usage: write-man-page.sh OUT [EMULATOR...] PROGRAM
# Writes the man page from what the program's --help says, so that the two cannot differ.
set -eu
out=$1
shift
version=$("$@" --version)
overview=$("$@" --help)

escape() {
    sed -e 's/\\/\\e/g' -e 's/-/\\-/g' -e "s/^[.']/\\\\\&&/"
}

# An option's line is "  -x, --name VALUE   what it does". A flag has no VALUE, and two spaces after its name.
describe_command() {
    escape | sed -E \
        -e '/^(Options:)?$/d' \
        -e 's/^Usage: (.*)/\\fB\1\\fR\n.PP/' \
        -e 's/^ +(\\-., )?(\\-\\-[^ ]+)( [^ ]+)? +/.TP\n\\fB\1\2\\fI\3\\fR\n/' \
        -e 's/^ +.*/.nf\n&\n.fi/'
}

{
    cat <<END
.TH SLUICE 1 "" "$version" "User Commands"
.nh
.ad l
.SH NAME
sluice \- run GLM language models on one NVIDIA GPU
.SH SYNOPSIS
.B sluice
.I COMMAND
.RI [ OPTIONS ]
.SH DESCRIPTION
$(printf '%s\n' "$overview" | sed -e '1d' -e '/^$/d' -e '/^Commands:/,$d' | escape)
Results go to standard output; progress, logs and errors go to standard error.
.SH COMMANDS
END
    for name in $(printf '%s\n' "$overview" | sed -n '/^Commands:/,/^$/s/^  \([a-z][^ ]*\) .*/\1/p'); do
        help=$("$@" "$name" --help)
        echo ".SS $name"
        printf '%s\n' "$help" | describe_command
    done
    cat <<'END'
.SH EXIT STATUS
0 for success, 1 for a failure, and 2 for wrong usage.
.SH FILES
Under the prefix at which Sluice is installed:
.TP
.I share/sluice/demo.gguf
The toy model that is used when no other is given.
.TP
.I share/doc/sluice
The manual.
END
} >"$out.new"
mv "$out.new" "$out"
