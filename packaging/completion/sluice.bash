# Completion for sluice in bash. It reads the program's own --help, so it is never out of date.

_sluice() {
    local program=${1/#\~/$HOME} word=$2 previous=$3 words= help value=
    # bash splits --name=value at the sign.
    [[ $word == = ]] && word=
    [[ $previous == = ]] && previous=${COMP_WORDS[COMP_CWORD - 2]}

    if ((COMP_CWORD == 1)) || [[ $previous == help ]]; then
        words=$("$program" --help 2>/dev/null | sed -n '/^Commands:/,/^$/s/^  \([a-z][^ ]*\) .*/\1/p')
        [[ $word == -* ]] && words='--help --version'
    else
        help=$("$program" "${COMP_WORDS[1]}" --help 2>/dev/null)
        if [[ $previous =~ ^-[-a-zA-Z0-9]+$ ]]; then
            value=$(sed -nE "s/^ +($previous, --[^ ]+|(-., )?$previous) ([^ ]+) .*/\3/p" <<<"$help")
        fi
        case $value in
        '') words=$(sed -nE 's/^ +(-., )?(--[^ ]+) .*/\2/p' <<<"$help") ;;
        *'|'*) words=${value//|/ } ;;
        FILE*) compopt -o default ;;
        D | DIR) compopt -o dirnames ;;
        esac
    fi
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$word")
}

complete -F _sluice sluice
