# Signals from scancel, and a requeue.
cat >listen.sh <<'END'
#!/bin/bash
trap "echo $1 >>heard" USR1
[ "$1" = script ] && { srun ./listen.sh task & ./listen.sh child & }
echo >$1.ready
while :; do sleep 0.2 & wait $!; done
END
chmod +x listen.sh
job=$(submit listen.sh script)
await_file task.ready
await_file child.ready
heard() { : >heard; scancel "$@"; await_file heard; sleep 1; sort -u heard; }
same 'heard -s USR1 $job'
same 'heard --signal=SIGUSR1 -b $job'
same 'heard $job.0 -s 10'
same 'heard --full -s USR1 $job'
same 'scancel -s KILL $job; await $job CANCELLED'

job=$(submit --open-mode append -o runs --wrap 'echo run ${SLURM_RESTART_COUNT-first}; exec sleep 3000')
await_file runs
scontrol requeue $job
until_true "grep -q 'run 1' runs"
await $job RUNNING
same 'grep ^run runs; sacct -DnPX -j $job -o jobid,state; scontrol show job $job | grep -o "Restarts=."'
job=$(submit --no-requeue --wrap 'exec sleep 3000')
await $job RUNNING
same 'scontrol requeue $job'
