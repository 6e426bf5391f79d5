# Jobs that have ended, as sacct and squeue show them.
ok=$(submit -J ok -w node1 --mem 100 -t 5 --wrap true)
bad=$(submit -J bad -w node1 --mem 100 -t 5 --comment 'a b' --wrap 'exit 3')
killed=$(submit -J killed -w node1 --mem 100 --wrap 'kill -9 $$')
stopped=$(submit -J stopped -w node1 --mem 100 --wrap 'echo up; exec sleep 3000')
never=$(submit -H -J never -a 1-3 --mem 100 --wrap true)
array=$(submit -J array -a 0-1 -w node1 --mem 100 --wrap 'exit $SLURM_ARRAY_TASK_ID')
await_file slurm-$stopped.out
same 'scancel $stopped $never'
await $ok,${array}_0 COMPLETED
await $bad,$killed,${array}_1 FAILED
await $stopped CANCELLED
until_true "sacct -nP -j $array | grep -q _0.batch"
until_true "! sacct -n -j $stopped,$array,$never | grep -qE 'RUNNING|PENDING'"
all=$ok,$bad,$killed,$stopped,$never

same 'sacct -j $all'
same 'sacct -b -j $ok -j $bad'
same 'sacct -j $ok,$bad,$stopped -P -o JobID,State,NodeList,Start,End,NTasks,NNodes,User,UID,Cluster,WorkDir'
same 'sacct -j $bad -p --delimiter=";" -o jobid,reqmem,timelimit,timelimitraw,qos,comment,reason'
same 'sacct -j $bad -o jobid%8,jobname%3,state%-12,st,ti,exit,no'
same 'sacct -nP -j $array -o jobid,state,exitcode | sort -t_ -k2'
same 'sacct -nP -j ${array}_1 -X -o jobid,state; sacct -nP -j $bad.batch -o jobid; sacct -n -j $bad.1'
same 'sacct -X --parsable2 --clusters all --noheader --format=JobName,State --starttime $began --endtime now --name bad,ok'
same 'sacct -nXP -S $began -E now -s F,CA -u root --name ok,bad,killed,stopped,never -o jobname | sort'
same 'sacct -nX -j $bad -o reqmem --units=G'
same 'SLURM_TIME_FORMAT=%Y sacct -nXP -j $ok -o start | tr 0-9 x'
same 'sacct -l -j 999 2>/dev/null; sacct -o all -j 999 2>/dev/null | tr -s " " "\n" | grep -c MaxRSS'
same 'sacct -o foo'
same 'sacct -u nobody-at-all'
same 'sacct -j abc 2>/dev/null'
same 'sacct -s foo 2>/dev/null'
same 'sacct -S junk 2>/dev/null'
same 'sacct -nu root -o Account%256 "|" tail -1 2>/dev/null'
differs '`sacct` leaves blank' 'sacct -nP -j $ok -o submitline'

same 'squeue -t all -j $all -S i | timeless'
same 'squeue -j $ok'
same 'scontrol show job $bad | grep -E "JobState|ExitCode"'
same 'scontrol hold $ok 2>&1 | sed 1!d'
same 'scontrol update jobid=$ok timelimit=5'
differs '`scontrol requeue` of a job that has failed' 'scontrol requeue $bad'

same 'scancel $ok; scancel 999; scancel ${array}_77; scancel -n nothing'
same 'scancel -s USR1 999'
same 'scancel'
same 'scancel abc'
same 'scancel -s FOO $ok'
same 'scancel -u nobody-at-all'
