# sbatch: its answers, a job's variables and files, and dependencies.
cat >vars.sh <<'END'
#!/bin/bash
#SBATCH --job-name=vars --mem=100 -w node1
#SBATCH -t 5 -o %x-%j.out -e %x-%j.err
echo "args: $*"; echo oops >&2
env | grep -E '^SLURMD?_' | sort
END
# Only one side sets these, but for the process id.
absent='SLURM_(CONF|TASK_PID|WORKING_CLUSTER|TMPDIR|JOB_QOS)'
variables() { grep -vE "^($absent)=" "$@"; }
run() { job=$(submit -W "$@"); }

same 'sbatch -H --wrap true 2>/dev/null; sbatch --parsable -H --wrap true 2>/dev/null'
run vars.sh a 'b c'
same 'variables vars-$job.out; cat vars-$job.err'
differs '`SLURM_WORKING_CLUSTER`' 'cut -d= -f1 vars-$job.out'
run -n 2 -c 2 --gres gpu:2 -p short -J other vars.sh
same 'variables other-$job.out'
run -N 2 --ntasks-per-node 2 -w 'node[1-2]' vars.sh
same 'variables vars-$job.out'
run -a 1-5:2 -o '%A_%3a.out' vars.sh
same 'ls ${job}_*; grep ARRAY ${job}_003.out'

same 'sbatch -W --wrap "exit 7" 2>/dev/null'
same 'printf "#!/bin/sh\necho piped\n" | sbatch -W -Q -o piped.out 2>/dev/null; cat piped.out'
same 'A=1 B=2 sbatch -WQ --export=A,C=3 -o env.out --wrap "echo \$A/\$B/\$C" 2>/dev/null; cat env.out'
same 'mkdir sub; sbatch -WQ -D sub -o pwd.out --wrap "pwd; echo \$SLURM_SUBMIT_DIR" 2>/dev/null; cat sub/pwd.out'
same 'echo old >kept.out; sbatch -WQ --open-mode=append -o kept.out --wrap "echo new" 2>/dev/null; cat kept.out'
same 'sbatch --frobnicate vars.sh 2>&1 | sed 1!d'
for bad in 'missing.sh' '-t soon vars.sh' '--mem 1X vars.sh' '--mem 99T vars.sh' \
  '--gres gpu:9 vars.sh' '-w node7 vars.sh'; do
  same "sbatch $bad 2>/dev/null"
done
same 'echo true >bare.sh; sbatch bare.sh 2>/dev/null'
differs 'So is a dependency on an unknown job' 'sbatch -H -d afterok:999 vars.sh 2>/dev/null'
differs 'exits with 255' 'sbatch -a 5-1 vars.sh 2>/dev/null'
differs 'default queue' 'sbatch -H -p nowhere --wrap true 2>/dev/null'

first=$(submit -H --wrap 'exit 1')
for kind in afterok afterany afternotok; do
  followers+=,$(submit -J $kind -d $kind:$first --wrap true)
done
scontrol release $first
await ${followers#,} 'CANCELLED COMPLETED'
same 'squeue -h -t all -j ${followers#,} -S i -o "%j %T"'
one=$(submit -J solo -d singleton --wrap 'until [ -e go ]; do sleep 0.2; done')
two=$(submit -J solo -d singleton --wrap true)
await $one RUNNING
await_reason $two Dependency
same 'squeue -h -j $two -o "%t %r %E"; touch go; await $two COMPLETED'
