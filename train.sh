#!/usr/bin/env bash
# Runs a training script on N ranks, setting up the environment on first use. See docs/launching.md.
set -euo pipefail
source "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/tools/environment.sh"

usage() {
    cat <<'END'
usage: bash train.sh FILE CONFIG N [--resume | --eval-only | --fast-dev-run | --dry-run] [key=value ...]
example: bash train.sh tools/train_net.py configs/gpt_quickstart.py 2
N is the number of ranks on this host. NODE, NODE_RANK, ADDR and PORT spread a run over several hosts.
END
}

case ${1:-} in -h | --help) usage && exit 0 ;; esac
[[ $# -ge 3 && $3 =~ ^[0-9]+$ ]] || { usage >&2 && exit 2; }

LIBAI_COMMAND=bash
for word in "$0" "$@"; do
    [[ $word =~ ^[[:alnum:]_@%+=:,./-]+$ ]] || word="'${word//\'/\'\\\'\'}'"
    LIBAI_COMMAND+=" $word"
done
export LIBAI_COMMAND

start_ranks "$3" "$(locate "$1")" --config-file "$(locate "$2")" "${@:4}"
