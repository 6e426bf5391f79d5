# What every case can use. $DEFAULT is the name of the default partition.
set -o pipefail
export LC_ALL=C
began=$(date +%FT%T)

_answer() {
  (eval "$2") >.out 2>.err
  local code=$?
  printf '%s\037%s\037%s\n-- stderr\n%s\n-- exit %s\0' "$1" "$2" "$(cat .out)" "$(cat .err)" $code
}
same() { _answer '' "$1"; }
differs() { _answer "$1" "$2"; }

# Prints the new job's id. dibs remarks on options that have no effect, and Slurm does not.
submit() { sbatch --parsable "$@" 2>.err || { cat .err >&2; kill $$; }; }

until_true() {
  local limit=$((SECONDS + 150))
  until eval "$1"; do
    [ $SECONDS -lt $limit ] || { { echo "gave up waiting for: $1"; squeue -t all; } >&2; exit 1; }
    sleep 0.3
  done
}
# await JOBS STATES waits until both the queue and the accounts have the jobs in those states.
await() {
  until_true "[ \"\$(squeue -hr -t all -j $1 -o %T | sort -u | xargs)\" = '$2' ]"
  until_true "[ \"\$(sacct -nPX -j $1 -o state | cut -d' ' -f1 | sort -u | xargs)\" = '$2' ]"
}
await_reason() { until_true "[ \"\$(squeue -h -j $1 -o %r)\" = $2 ]"; }
await_file() { until_true "[ -s $1 ]"; }

# Blanks out the seconds for which jobs have run, which no two runs share.
timeless() { sed -E 's/(^|[ =|])(00:0)?0:[0-5][0-9]($|[ |])/\1\20:SS\3/g'; }

finish() {
  scancel --me
  until_true '[ -z "$(squeue -h)" ]'
}
