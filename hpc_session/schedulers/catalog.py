"""Every scheduler, by its name."""

from hpc_session.schedulers import local, ssh
from hpc_session.schedulers.base import Scheduler
from hpc_session.schedulers.batch import flux, lsf, pbs, sge, slurm, torque
from hpc_session.schedulers.batch.adapter import BatchScheduler

FALLBACK = local.Local()  # where no other answers
FOR_HOSTS = ssh.Ssh()  # what --hosts chooses
_ALL = [FALLBACK, slurm.Slurm(), pbs.Pbs(), torque.Torque(), lsf.Lsf(), sge.GridEngine(), flux.Flux(), FOR_HOSTS]

SCHEDULERS: dict[str, Scheduler] = {scheduler.name: scheduler for scheduler in _ALL}
BATCH_SCHEDULERS = {scheduler.name: scheduler for scheduler in _ALL if isinstance(scheduler, BatchScheduler)}
