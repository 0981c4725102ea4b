"""Where a session runs. Each scheduler is one file, which only builds commands and parses replies."""

from hpc_session.schedulers import local, lsf, pbs, slurm, ssh, torque
from hpc_session.schedulers.base import Scheduler
from hpc_session.schedulers.batch import BatchScheduler

FALLBACK = local.Local()  # where no other answers
_ALL = [FALLBACK, slurm.Slurm(), pbs.Pbs(), torque.Torque(), lsf.Lsf(), ssh.Ssh()]

SCHEDULERS: dict[str, Scheduler] = {scheduler.name: scheduler for scheduler in _ALL}
BATCH_SCHEDULERS = {scheduler.name: scheduler for scheduler in _ALL if isinstance(scheduler, BatchScheduler)}
