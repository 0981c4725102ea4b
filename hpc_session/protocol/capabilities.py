"""What a session does beyond running cells, in parts that can each be off. Pure.

Each part rests on something of torch's that we patch or read. `engine/compat/` has that code, and its proof.
"""

from collections.abc import Collection
from dataclasses import dataclass

from hpc_session.util import versions


@dataclass(frozen=True)
class Capability:
    title: str
    cost: str  # what the user loses without it
    needs: tuple[str, ...] = ()
    after_failure: str = ""  # what the user must then do, after an iteration was broken off
    is_for_gpus: bool = False


CAPABILITIES = {
    "groups": Capability(
        "Watching process groups",
        "The session can't see a rank's collectives, so after most failed cells it needs `%hpc_ddp restart`.",
    ),
    "tracing": Capability(
        "Finding deadlocks",
        "A deadlock is not explained, and ends only by --stall-timeout or the stop button.",
        needs=("groups",),
    ),
    "recovery": Capability(
        "Freeing ranks that wait",
        "After an error that leaves ranks in a collective, the session needs `%hpc_ddp restart`.",
        needs=("groups",),
    ),
    "worlds": Capability(
        "Giving a cell its own world", "`--independent`, `--world` and `map` are refused.", needs=("groups",)
    ),
    "ddp": Capability(
        "Repairing DDP models",
        "After a failed cell, wrap the model in DDP again.",
        after_failure="DDP models were not repaired: wrap each module in DDP again.",
    ),
    "fsdp": Capability(
        "Repairing FSDP2 models",
        "After a failed cell, build such a model again, and load a checkpoint.",
        after_failure="If a model uses FSDP2, it was not repaired: build it again, and load a checkpoint.",
    ),
    "scaler": Capability(
        "Repairing a GradScaler",
        "After a failed cell, make the scaler again.",
        after_failure="If you use a GradScaler, it was not repaired: make it again on every rank.",
    ),
    "graphs": Capability(
        "Watching CUDA graphs", "A graph that holds a collective keeps a recovery from ending.", is_for_gpus=True
    ),
    "training": Capability(
        "Watching the training",
        "The stop button interrupts in the middle of a step, the monitor shows no steps, and replicas that drift apart "
        "are not reported. After a failed cell the ranks' weights may differ, or hold garbage on GPUs.",
        needs=("groups", "ddp", "graphs"),
    ),
    "timers": Capability(
        "Timing waits", "The monitor shows no rates or shares of time, and `profile` is refused.", needs=("training",)
    ),
    "profiler": Capability("Taking torch's trace", "`profile` writes no trace file."),
    "timeouts": Capability(
        "Lifting torch's timeouts", "A collective in a subgroup fails after torch's own timeout, as under torchrun."
    ),
    "loaders": Capability(
        "Sparing a loader's workers",
        "The stop button ends a DataLoader's workers, so make its iterator again. In a pause, use another loader.",
    ),
    "launchers": Capability(
        "Adapting mp.spawn", "It starts processes that can't join the group. Call its function directly."
    ),
    "scripts": Capability(
        "Resetting torch around a script", "One `run` may affect the next: use `%hpc_ddp run --fresh`."
    ),
    "compiler": Capability(
        "Adapting to torch.compile", "A step of your own optimizer can't be compiled with fullgraph=True."
    ),
    "cpu_side": Capability(
        "Adding gloo to NCCL groups",
        "A collective on a CPU tensor fails, as under torchrun.",
        needs=("groups",),
        is_for_gpus=True,
    ),
    "gil": Capability(
        "Waiting for the GPU without Python's lock",
        "A rank that waits in torch.save or at a kernel's first launch may need `%hpc_ddp restart`.",
        is_for_gpus=True,
    ),
    "batches": Capability(
        "Closing NCCL's batches",
        "After an error in batch_isend_irecv or an uneven collective, use `%hpc_ddp restart`.",
        is_for_gpus=True,
    ),
}


def with_dependents(names: Collection[str]) -> list[str]:
    """These, and all that can't work without them."""
    found: list[str] = []
    for name, capability in CAPABILITIES.items():  # each comes after what it needs
        if name in names or any(need in found for need in capability.needs):
            found.append(name)
    return found


def describe(name: str, problem: str) -> str:
    """`problem` is empty for one that is only off because another is."""
    capability = CAPABILITIES[name]
    if not problem:
        return f"{capability.title} is off too. {capability.cost}"
    return (
        f"{capability.title} is off, since it failed with this torch ({problem}). {capability.cost} {versions.REMEDY}"
    )
