# What scontrol and the other commands answer without asking about any job.
same 'scontrol show hostnames "a[1-3],b,gpu[08-10]"'
same 'SLURM_JOB_NODELIST="n[1,5]" SLURM_NODELIST="n[1,5]" scontrol show hostname'
same 'scontrol show hostlist a1,a2,b,a3; scontrol show hostlistsorted a1,a2,b,a3'
printf 'n1\nn2\n' >hosts
same 'scontrol show hostlist $PWD/hosts'
differs '`scontrol show hostnames` fails' 'scontrol show hostnames'
same 'scontrol show foo'
same 'scontrol foo'
same 'scontrol hold'
same 'scontrol show res'
same 'for c in squeue sinfo sacct scancel scontrol; do $c --version | sed s/-wlm//; done'
differs '`sacctmgr` and `sshare` list nothing' 'sacctmgr -n -s list user root format=account'
