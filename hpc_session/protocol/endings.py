"""The kinds of a session's end. Records store them, so none may be dropped."""

from typing import Literal

StopKind = Literal["stopped", "stopped_in_panel", "start_cancelled"]
STOP_REASONS: dict[StopKind, str] = {
    "stopped": "stopped by the user",
    "stopped_in_panel": "stopped from the JupyterLab panel",
    "start_cancelled": "the start was interrupted",
}
EndKind = StopKind | Literal[
    "idle", "no_notebook", "time_limit", "signal",
    # By the scheduler
    "never_starts", "cancelled", "removed", "withdrawn", "preempted", "node_lost", "out_of_memory", "job_ended",
    "evicted",
    # By a failure
    "no_gpus", "start_failed", "start_timeout", "agent_exited", "agent_lost", "launcher_exited", "helper_died",
    "controller_died", "coordinator_lost", "other_version", "internal_error", "unknown",
]  # fmt: skip
