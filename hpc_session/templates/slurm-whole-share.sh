#: srun would take these from the job, and give the agent one task's share of its node.
unset SLURM_{CPUS,NTASKS}_PER_GPU SLURM_{CPUS,GPUS,TRES}_PER_TASK SLURM_NTASKS_PER_TRES SLURM_{GPU,TRES}_BIND
