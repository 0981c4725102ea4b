"""Every scheduler, by its name."""

from hpc_session.schedulers import local, ssh
from hpc_session.schedulers.base import Scheduler
from hpc_session.schedulers.batch import flux, lsf, pbs, sge, slurm, torque
from hpc_session.schedulers.batch.adapter import BatchScheduler
from hpc_session.schedulers.kubernetes import pod_scheduler

FALLBACK = local.Local()  # where no other answers
FOR_HOSTS = ssh.Ssh()  # what --hosts chooses
FOR_PODS = pod_scheduler.Kubernetes()
_BATCH = [slurm.Slurm(), pbs.Pbs(), torque.Torque(), lsf.Lsf(), sge.GridEngine(), flux.Flux()]
_ALL = [FALLBACK, *_BATCH, FOR_PODS, FOR_HOSTS]

SCHEDULERS: dict[str, Scheduler] = {scheduler.name: scheduler for scheduler in _ALL}
BATCH_SCHEDULERS: dict[str, BatchScheduler] = {scheduler.name: scheduler for scheduler in _BATCH}
