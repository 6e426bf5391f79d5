# Jobs that run and wait, as squeue, sinfo and scontrol show them.
printf '#!/bin/sh\nexec sleep 3000\n' >long.sh
same 'squeue'
same 'sinfo'
big=$(submit -J a-long-job-name -w node1 --gres gpu:a100:1 -c 2 -t 1-2 --mem 2G long.sh)
wide=$(submit -N 2 -p short -t 30 --mem 100 --comment 'a b' long.sh)
await $big,$wide RUNNING
array=$(submit -a 1-9%1 -w node2 -t 5 --mem 100 long.sh)
await ${array}_1 RUNNING
later=$(submit -d afterok:$big --mem 1536 --wrap true)
timed=$(submit -b now+1hour -J timed --mem 100 --wrap true)
held=$(submit -H -J held -a 0-20:2 --mem 100 --wrap true)
ragged=$(submit -H -J ragged -a 0-10:2,15 --mem 100 --wrap true)
busy=$(submit -c 4 -w node1 -J busy --mem 100 --wrap true)
await_reason $busy Resources

same 'squeue -S i | timeless'
same 'squeue -l -S -i | timeless'
same 'squeue -h -o "%P %t" | uniq'
same 'squeue --me -h -t R -S j,i -o "%i|%5j|%.5j|%.j|%10u|%T %D %C %m %l %b %N %B %k %o %Z %F %K"'
same 'squeue -h -u root -t pd -S i -o "%i %r %E %m %M %L %K %a %q %v %y %z %U %G %g"'
same 'squeue -j $big -O "jobid,name:5,username:.10,state:|,reason:3x,tres-per-node:,numtasks"'
same 'squeue -j $big -O tres-alloc:50,stdout:0,cpus-per-task:.3,restartcnt,batchflag,requeue'
same 'squeue -j $big -o %all | sed 1!d'
same 'squeue -r -j $array -S i -o "%i %t"'
same 'squeue -h -j ${array}_3,${array}_1 -S i -o %i'
same 'squeue -h -n held,timed -S i -o %i; squeue -h -p short -o %j; squeue -h -w node2 -S i -o %i'
same 'squeue --start -j $timed'
same 'SQUEUE_FORMAT="%j %t" squeue -j$big'
same 'squeue -j 999'
same 'squeue -j 999,998'
same 'squeue -j abc'
same 'squeue --frobnicate'
same 'squeue -t foo 2>&1 | sed 1!d'
same 'squeue -j $big -O foo,jobid'
differs '`squeue --steps`' 'squeue -s'
differs '`Priority` is 1 more' 'squeue -h -j $big -o %Q'

same 'sinfo; sinfo -s; sinfo -l; sinfo -N | sort; sinfo -Nl -p short'
same 'sinfo -o "%P %G %D %N %c %m %f %C %t %T %F %A %l %a %E"'
same 'sinfo -h -o %G; sinfo -o %P; sinfo -h -p short -n node2; sinfo -t idle; sinfo -p foo'
same 'sinfo -N -p short -O nodehost,gres,gresused:30,cpusstate,memory,allocmem,statecompact'
same 'sinfo -t foo 2>/dev/null'

fields() { tr -s ' \n' '\n' | grep -vE "^($1)=" | grep . | timeless; }
unkept='AccrueTime|SuspendTime|SecsPreSuspend|LastSchedEval|Scheduler|AllocNode:Sid|Power'
same 'scontrol show job $big | fields "$unkept|Priority|DibsId"'
same 'scontrol -o show job $later | fields "$unkept|Priority|DibsId"'
same 'scontrol show job ${array}_1 | sed -n "1p;4p"; scontrol show jobid=$held | sed -n "1p;4p"'
same 'scontrol show partition short | fields "OverTimeLimit|PreemptMode|JobDefaults"'
same 'scontrol show node node1 | grep -oE "\b(NodeName|CPU(Alloc|Tot)|Gres|RealMemory|AllocMem|State|Partitions|...TRES|AllocTRES)=\S*"'
differs '`scontrol show` leaves out' 'scontrol show job $big'
same 'scontrol show config | grep -E "^(ClusterName|MinJobAge|SLURM_VERSION) "; scontrol ping'
same 'scontrol show job 999'
same 'scontrol show node foo'
same 'scontrol show partition foo'

await $later PENDING
await $held PENDING
until_true "sacct -nP -j $array | grep -qF '[2-9'"
same 'sacct -j $big,$wide,$later,$held,$array -o jobid%20,jobname,partition,account,alloccpus,state,exitcode,nodelist'
same 'sacct -XP -j $big,$wide,$later -o reqmem,reqtres,alloctres,timelimit,nnodes,allocnodes,end | sed 1,3!d'
same 'sacct -nX -s R -o jobname,state'

same 'scontrol hold $busy; squeue -h -j $busy -o %t; scontrol release $busy'
same 'scontrol update JobId=$big TimeLimit=2:00:00; scontrol update job=$big timelimit+=30; squeue -h -j $big -o %l'
same 'scontrol update jobid=$timed JobName=renamed Partition=short TimeLimit=7 Comment=hi; squeue -h -j $timed -o "%j %P %l %k"'
same 'scontrol update jobid=$later Dependency=afterany:$wide; squeue -h -j $later -o %E'
same 'scontrol update jobid=$array ArrayTaskThrottle=2; await ${array}_2 RUNNING; squeue -h -j $array -S i -o "%i %t" | sort'
same 'scontrol update jobid=999 timelimit=5'
same 'scontrol update jobid=$busy foo=5 2>/dev/null'
same 'scontrol requeue $busy'
differs '`scontrol hold` takes only waiting jobs' 'scontrol hold $wide'

same 'scancel "${array}_[4-6]" ${array}_9; squeue -h -t pd -j $array -o %i'
same 'scancel -p short $big; scancel -t pd -n a-long-job-name; squeue -h -j $big -o %t'
same 'scancel -n ragged; scancel -u root -t PENDING; squeue -h -t pd'
same 'scontrol update nodename=node2 state=drain reason="new fan"; sinfo; sinfo -h -R -o "%20E %N"'
same 'scancel $wide,$array; await $wide CANCELLED; await ${array}_1,${array}_2 CANCELLED; sinfo -N -p short -o "%N %t %T %C %E"'
scontrol update nodename=node2 state=resume
