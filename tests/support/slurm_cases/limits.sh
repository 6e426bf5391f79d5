# A warning ahead of the time limit, and the end at it. Slurm's shortest limit is a minute.
job=$(submit -t 1 -w node1 --signal B:USR1@30 -o out --wrap 'trap "echo warned" USR1; while :; do sleep 1 & wait $!; done')
await $job TIMEOUT
same 'grep -c warned out; sacct -nP -j $job -o jobid,state,exitcode,timelimit; squeue -h -t all -j $job -o "%t %R"'
