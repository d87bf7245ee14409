#!/bin/bash
# Slurm runs this again after a pre-emption, and the run resumes. The launcher sets the variables above.
# shellcheck disable=SC2154
set -uo pipefail
rm -f "$records/slurm.exit"
trap 'exit 143' TERM

export PYTHONPATH="$records/site:$records/work${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
export JAXWIR_PLATFORM="$platform" JAXWIR_COORDINATOR="$coordinator"
# Some releases of Slurm do not pass the job's CPUs for each task on to srun.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 "$python" -P -m jaxwir.main "${arguments[@]}"
status=$?
((status == 143)) || echo "$status" >"$records/slurm.exit"
exit "$status"
