#!/usr/bin/env bash
# Runs an inference script on N ranks, as train.sh runs a training script. See docs/generation.md.
set -euo pipefail
source "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/environment.sh"

usage() {
    cat <<'END'
usage: bash tools/infer.sh FILE N [arguments of FILE]
N is the number of ranks on this host. NODE, NODE_RANK, ADDR and PORT spread the ranks over several hosts.
END
}

case ${1:-} in -h | --help) usage && exit 0 ;; esac
[[ $# -ge 2 && $2 =~ ^[0-9]+$ ]] || { usage >&2 && exit 2; }

start_ranks "$2" "$(locate "$1")" "${@:3}"
