#!/bin/sh
# One job of the storm: job.sh NAME SECONDS EXIT_CODE [COMMAND...]
# Appends are atomic, so the ledger's order is the order in which things happened.
name=$1.${DIBS_INDEX:-0} seconds=$2 code=$3
shift 3
note() { echo "$1 $name $DIBS_JOB_ID $DIBS_ATTEMPT ${CUDA_VISIBLE_DEVICES:--}" >> "$LEDGER"; }
trap 'note stopped; exit 143' TERM
note began
"$@" || { note stopped; exit 143; }
echo "some output"
if [ "$seconds" != 0 ]; then
    sleep "$seconds" &
    wait $! || { note stopped; exit 143; }
fi
trap '' TERM
echo "{\"by\": \"$name\", \"attempt\": $DIBS_ATTEMPT, \"word\": \"${WORD:-}\"}" > "$DIBS_RESULT"
[ "$code" = 0 ] || echo "ValueError: in $name" >&2
note "exit$code"
exit "$code"
