# shellcheck shell=bash disable=SC2016,SC2172
# A session's shell reads this first: an interactive bash, or sh where there is no bash.
# It reports to descriptor 4 of its parent, in the records that host.zig describes.

__sandbox_begin() {
    __sandbox_busy=1
    command printf '\000B\000' >>"/proc/$PPID/fd/4"
    return "${__sandbox_status:-0}"
}

__sandbox_end() {
    __sandbox_status=$? __sandbox_busy=
    command printf '\000S%s\000' "$__sandbox_status" >>"/proc/$PPID/fd/4"
    __sandbox_ready
}

__sandbox_ready() {
    set +e
    {
        command printf '\000T'
        if [ -n "${BASH_VERSION-}" ]; then __sandbox_bash_state; else __sandbox_sh_state; fi
        command printf '\000R\000'
    } >>"/proc/$PPID/fd/4"
}

__sandbox_bash_state() {
    # After a child that was killed, bash goes on with the script. Only its own SIGINT makes it drop all that runs.
    builtin trap '[[ ${BASH_SOURCE[*]-} != */proc/[0-9]*/fd/3* ]] || { \builtin trap - INT; \builtin kill -INT $$; }' 63
    builtin printf 'builtin cd -- %q\nunset OLDPWD\n' "${PWD-.}"
    builtin umask -p
    builtin declare -p
    builtin printf 'shopt -s extglob\n'
    builtin declare -f
    builtin printf 'builtin shopt -u extglob\nbuiltin shopt -s %s\n' "${BASHOPTS//:/ }"
    builtin alias -p
    builtin printf '\\builtin set -o %s\n' "${SHELLOPTS//:/ -o }"
}

__sandbox_sh_state() {
    trap '[ -z "$__sandbox_busy" ] || exit 130' 63
    set
    export -p
    command printf 'cd "$PWD"\numask '
    umask
}

__sandbox_busy=
if [ -n "${BASH_VERSION-}" ]; then
    readonly -f __sandbox_begin __sandbox_end __sandbox_ready __sandbox_bash_state __sandbox_sh_state
    unset HISTFILE MAILCHECK
fi

trap '{ __sandbox_status=$? __sandbox_busy=; __sandbox_ready; } 2>/dev/null' EXIT
# shellcheck disable=SC1091
. /proc/self/fd/3; exec 3<&-; __sandbox_ready
