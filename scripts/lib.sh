# shellcheck shell=bash disable=SC2034 # other scripts use the variables
# Shared by the scripts and their steps. Sourcing it moves to the top of the checkout.
set -euo pipefail
# A script's help is the comment at its top.
[[ ${1-} != --help && ${1-} != -h ]] || exec sed -n '2,/^[^#]/s/^# \?//p' "$0"
cd "$(dirname "${BASH_SOURCE[0]}")/.."

ZIG_VERSION=0.15.2
BWRAP_VERSION=0.12.0
# What systemd and sudo search.
SYSTEM_PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
SKIPPED=77
TOOLS=${XDG_CACHE_HOME:-$HOME/.cache}/sandbox-supervisor
PATH=$TOOLS/bin:$PATH:$HOME/.cargo/bin:$TOOLS/conda/bin:/usr/sbin:/sbin

say() { echo "${0##*/}: $*" >&2; }
die() { say "$*"; exit 1; }
have() { type -P "$1" >/dev/null; }
as_root() { if ((EUID == 0)); then "$@"; else sudo "$@"; fi; }

# skip REASON: end this step as skipped.
skip() { echo "skipped: $*"; exit $SKIPPED; }

# needs TOOL...: skip this step unless each is installed.
needs() {
    local tool
    for tool; do have "$tool" || skip "$tool is not installed"; done
}

# sources PATHSPEC...: the project's files, committed or not, one a line.
sources() {
    git ls-files --cached --others --exclude-standard -- "$@" | while read -r file; do
        [[ ! -f $file ]] || echo "$file"
    done
}

# Finds Zig as the build does.
zig() {
    if [[ ${ZIG-} ]]; then
        command "$ZIG" "$@"
    elif [[ $(command zig version 2>/dev/null) == "$ZIG_VERSION" ]]; then
        command zig "$@"
    else
        python3 -m ziglang "$@"
    fi
}

# scenarios ARG...: build the binary with its test controls, then vm-tests/run ARG...
scenarios() {
    [[ " $* " != *" --guest "* || $(uname -m) == x86_64 ]] || skip "the guest needs an x86-64 host"
    cargo build --locked --all-features --bins --examples
    if [[ ${ALLOW_SKIPS-} ]]; then vm-tests/run "$@"; else vm-tests/run --no-skips "$@"; fi
}

step_name() {
    local file=${1##*/}
    file=${file#*-}
    echo "${file%.sh}"
}

# run_steps FOLDER "SETUP GROUPS" [--list | NAME...]: run FOLDER/NN-NAME.sh in order, past failures.
# A skipped step fails the run, unless ALLOW_SKIPS is set.
run_steps() {
    local folder=$1 groups=$2 steps=() summary=() step name status started verdict
    local -A count=([passed]=0 [failed]=0 [skipped]=0)
    shift 2
    if [[ ${1-} == --list ]]; then
        for step in "$folder"/*.sh; do printf '%-20s %s\n' "$(step_name "$step")" "$(sed -n '2s/^# //p' "$step")"; done
        return
    fi
    (($#)) || steps=("$folder"/*.sh)
    for name; do
        steps+=("$folder"/[0-9][0-9]-"$name".sh)
        [[ -f ${steps[-1]} ]] || die "there is no step $name (see --list)"
    done
    # shellcheck disable=SC2086 # a list of words
    scripts/setup $groups
    for step in "${steps[@]}"; do
        name=$(step_name "$step") started=$SECONDS status=0
        echo "=== $name"
        bash "$step" </dev/null || status=$?
        case $status in
        0) verdict=passed ;;
        "$SKIPPED") verdict=skipped ;;
        *) verdict=failed ;;
        esac
        count[$verdict]=$((count[$verdict] + 1))
        summary+=("$(printf '%-8s %5ds  %s' "$verdict" $((SECONDS - started)) "$name")")
    done
    printf '%s\n' "=== summary" "${summary[@]}"
    echo "steps: ${count[passed]} passed, ${count[failed]} failed, ${count[skipped]} skipped, in ${SECONDS}s"
    ((count[skipped] == 0)) || [[ ${ALLOW_SKIPS-} ]] || die "a step was skipped; ALLOW_SKIPS=1 accepts that"
    ((count[failed] == 0))
}
