#!/bin/bash
# From an environment that has eagermesh: sbatch deploy/slurm.sbatch train.py [ARGUMENT...]
#SBATCH --job-name=eagermesh
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --time=01:00:00
set -euo pipefail
: "${1:?name a Python script, as in: sbatch slurm.sbatch train.py}"

# A new token for each job, in a file that only its owner can read. Every node must see this folder.
EAGERMESH_TOKEN_FILE=$(mktemp "$HOME/.eagermesh-token.XXXXXXXX")
trap 'rm -f "$EAGERMESH_TOKEN_FILE"' EXIT
python -c 'import secrets; print(secrets.token_hex(32))' >"$EAGERMESH_TOKEN_FILE"
export EAGERMESH_TOKEN_FILE
unset EAGERMESH_TOKEN       # it would take precedence
export SLURM_EXPORT_ENV=ALL # or sbatch's --export would keep the file's name from the tasks

srun python "$@"
