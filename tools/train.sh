#!/usr/bin/env bash
# The original LiBai's place for train.sh. Sourcing keeps $0, so the run records the command as typed.
source "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/../train.sh"
