#!/usr/bin/env bash
# bash projects/my_project/train.sh tools/train_net.py projects/my_project/configs/config.py N [key=value ...]
set -euo pipefail
checkout=$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/../..

# In a checkout of LiBai, its own train.sh sets up the environment and launches.
if [[ -f $checkout/train.sh && -d $checkout/libai ]]; then
    source "$checkout/train.sh"
fi

# Elsewhere LiBai is installed, and its default trainer stands in for tools/train_net.py.
[[ $# -ge 3 ]] || { echo "usage: bash $0 FILE CONFIG N [key=value ...]" >&2 && exit 2; }
script=$1
[[ -e $script || $script != tools/train_net.py ]] || script=libai.engine.main:main
exec "${LIBAI_PYTHON:-python3}" -m libai.launch --nproc "$3" -- "$script" --config-file "$2" "${@:4}"
