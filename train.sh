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

# A path that is not in the working folder may be one in the checkout.
locate() { if [[ ! -e $1 && -e $root/$1 ]]; then printf '%s' "$root/$1"; else printf '%s' "$1"; fi; }

case ${1:-} in -h | --help) usage && exit 0 ;; esac
[[ $# -ge 3 && $3 =~ ^[0-9]+$ ]] || { usage >&2 && exit 2; }

LIBAI_COMMAND=bash
for word in "$0" "$@"; do
    [[ $word =~ ^[[:alnum:]_@%+=:,./-]+$ ]] || word="'${word//\'/\'\\\'\'}'"
    LIBAI_COMMAND+=" $word"
done
export LIBAI_COMMAND

prepare_environment requirements.txt
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
# By path: `-m` would let files in the working folder stand in for the launcher's imports.
exec "$python" "$root/libai/launch/__main__.py" --nproc "$3" -- \
    "$(locate "$1")" --config-file "$(locate "$2")" "${@:4}"
