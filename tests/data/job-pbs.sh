#!/bin/bash
#PBS -N hpc-ddp-1
#PBS -o job.log
#PBS -j oe
#PBS -r n
#PBS -S /bin/bash
#PBS -V
#PBS -l select=1:ncpus=16:ngpus=4:gpu_type=a100:mem=65536mb+1:ncpus=8:ngpus=2:gpu_type=a100:mem=65536mb
#PBS -l place=scatter
#PBS -l walltime=01:30:00
#PBS -q gpu
#PBS -A p1

source /sessions/a/variables.sh 2>/dev/null
trap '' TERM INT HUP USR1 USR2 XCPU
hosts=($(awk '!seen[$1]++' "$PBS_NODEFILE"))
for host in "${hosts[@]}"; do
  pbsdsh -n "$(awk -v h="$host" '$1 == h {print NR - 1; exit}' "$PBS_NODEFILE")" -- /bin/bash /sessions/a/agent.sh &
done
wait
for _ in $(seq 1500); do compgen -G '/sessions/a/node-*.running' >/dev/null || break; sleep 0.2; done
# qsub -x 1 job.sh
