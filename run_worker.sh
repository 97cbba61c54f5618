#!/usr/bin/env bash
# Becomes one worker task of a cluster:
#   run_worker.sh COMMAND --ps_hosts=HOST:PORT,... --worker_hosts=HOST:PORT,... --task_index=N [flags]
# TF_CONFIG can take the place of those three flags. PYTHON names the interpreter; by default it is that of the
# tfdist on PATH, or else of .venv beside this script.
set -euo pipefail

if [[ $# -eq 0 || $1 == -* ]]; then
  echo "usage: run_worker.sh COMMAND [flags]    (tfdist --help lists the commands)" >&2
  exit 2
fi
if [[ -z ${PYTHON:-} ]] && command -v tfdist >/dev/null; then
  exec tfdist "$1" --job_name=worker "${@:2}"
fi
here=$(dirname "$(realpath "$0")")
[[ -n ${PYTHON:-} || ! -x $here/.venv/bin/python ]] || PYTHON=$here/.venv/bin/python
PYTHONPATH=$here${PYTHONPATH:+:$PYTHONPATH} exec "${PYTHON:-python3}" -m tfdist "$1" --job_name=worker "${@:2}"
