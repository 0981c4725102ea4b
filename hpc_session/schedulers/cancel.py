"""Gives a job back."""

import time

from hpc_session.schedulers import BATCH_SCHEDULERS
from hpc_session.schedulers.command_runner import run


def cancel(scheduler_name: str, job_id: str, job_name: str) -> str:
    """Waits briefly for the job to leave the queue. Returns a complaint if it may still be there."""
    scheduler = BATCH_SCHEDULERS[scheduler_name]
    reply = run(scheduler.cancel(job_id, job_name))
    for pause in (0.1, 0.3, 0.6, 1, 2, 3, 3):
        time.sleep(pause)
        state = scheduler.parse_status(run(scheduler.status(job_id))).state
        if state in ("ended", "unknown") or reply.code:
            break
    if reply.code and state not in ("ended", "ending"):
        remedy = "It exits within 2 min if it runs; `hpc-ddp stop` tries again."
        return f"Job {job_id} could not be cancelled. {reply}\n{remedy}"
    return ""
