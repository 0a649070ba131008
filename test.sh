#!/usr/bin/env bash
# bash test.sh [pytest arguments]: runs the tests, setting up the environment on first use.
set -euo pipefail
source "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/tools/environment.sh"

prepare_environment requirements.txt requirements-dev.txt
cd -- "$root"
# Most tests start several ranks themselves. LIBAI_TEST_WORKERS=2 also runs two test files at a time.
exec "$python" -m pytest --numprocesses "${LIBAI_TEST_WORKERS:-0}" --dist loadfile -ra "$@"
