#!/bin/bash
#PBS -N hpc-ddp-1
#PBS -o job.log
#PBS -j oe
#PBS -r n
#PBS -S /bin/bash
#PBS -V
#PBS -l nodes=1:ppn=16:gpus=4:exclusive_process:a100+1:ppn=8:gpus=2:exclusive_process:a100
#PBS -l mem=131072mb
#PBS -l walltime=01:30:00
#PBS -q gpu
#PBS -A p1

source /sessions/a/variables.sh 2>/dev/null
trap '' TERM INT HUP USR1 USR2 XCPU
hosts=($(awk '!seen[$1]++' "$PBS_NODEFILE"))
pbsdsh -u /bin/bash /sessions/a/agent.sh
for _ in $(seq 1500); do compgen -G '/sessions/a/node-*.running' >/dev/null || break; sleep 0.2; done
# qsub -x 1 job.sh
