# srun and salloc: tasks, their ranks and GPUs, their output and exit codes.
inside() { rm -f out; sbatch -WQ -o out "${@:2}" --wrap "$1" 2>/dev/null; code=$?; sort out; return $code; }
echo 'echo $SLURM_PROCID/$SLURM_NTASKS $SLURM_LOCALID $SLURM_NODEID $SLURMD_NODENAME $SLURM_STEP_ID' >rank.sh
echo 'env | grep -E "^SLURM_(STEP_(ID|NUM_.*|NODELIST|TASKS_PER_NODE)|STEPID|N(TASKS|PROCS|NODES)|TASKS_PER_NODE|CPUS_PER_TASK|JOB_(ID|NAME|NODELIST|NUM_NODES))="' >step.sh
echo 'echo $SLURM_PROCID $(echo $CUDA_VISIBLE_DEVICES | tr , " " | wc -w)' >gpus.sh

same 'inside "srun sh rank.sh" -N 2 --ntasks-per-node 2'
same 'inside "srun sh rank.sh" -N 2 -n 3'
same 'inside "srun -N1 -n1 -w node2 sh rank.sh; srun -N1 -n2 -r0 sh rank.sh" -N 2 -n 4'
same 'inside "srun -n1 -N1 -w node1 sh step.sh" -N 2 -n 4'
same 'inside "srun -l echo hi" -n 2 -w node1'
same 'inside "srun sh gpus.sh" -n 2 --gres gpu:2'
same 'inside "srun sh gpus.sh" -n 2 --gpus-per-task 1 -w node1'
same 'inside "srun -o task%t.out sh rank.sh; cat task0.out task1.out" -n 2 -w node1'
same 'inside "srun sh -c \"exit 5\" 2>/dev/null" -n 2'
same 'inside "srun -n 9 true 2>/dev/null" -n 2'
same 'inside "echo fed | srun cat" -n 2'
same 'inside "scontrol show hostnames" -N 2'

export SLURM_ACCOUNT=root
same 'srun -w node1 -n 2 sh rank.sh 2>/dev/null | sort'
same 'srun -N 2 sh step.sh 2>/dev/null | sort'
same 'srun sh -c "echo out; echo err >&2; exit 4" 2>err; code=$?; grep -x err err; exit $code'
same 'srun sh -c "kill -9 \$\$" 2>/dev/null'
same 'srun no-such-program 2>/dev/null'
same 'echo typed | srun cat 2>/dev/null'
same 'salloc -N 2 srun sh rank.sh 2>/dev/null | sort'
same 'salloc -w node1 sh -c "echo \$SLURM_JOB_NODELIST \$SLURM_NNODES; exit 3" 2>/dev/null'
same 'srun -J once -w node1 true 2>/dev/null; until_true "sacct -nX --name once | grep -q COMPLETED"; sacct -nP --name once -o jobid,state'
differs '`sacct` has one step' 'job=$(submit -W --wrap "srun true; srun true"); await $job COMPLETED; sacct -nP -j $job -o jobid'
