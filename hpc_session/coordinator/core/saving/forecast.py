"""Tells the user, when training begins, that a save may not fit into the space or the time that there is."""

from hpc_session.protocol.save_format import Manifest
from hpc_session.protocol.save_link import StateSize
from hpc_session.util.units import format_bytes, format_duration
from hpc_session.util.wording import some

# Bytes a second that are assumed until a save has been timed: to a shared disk, and through the coordinator.
_RATES = {True: 200 << 20, False: 20 << 20}


def seconds(size: int, is_shared: bool) -> float:
    return size / _RATES[is_shared]


def warning(size: StateSize, folder: str, free: int, margin: float | None) -> str:
    """`margin` is the time before the job is killed at its limit, if it is."""
    for needed, what in ((size.training, "The models and optimizers"), (size.total, "The variables")):
        rest = " Models and optimizers are saved first." if what == "The variables" else ""
        if needed > free // 2:
            return (
                f"{what} take about {format_bytes(needed)}, and a save may use only half of the {format_bytes(free)} "
                f"that are free in {folder}.{rest} Free some space, or start with --save-dir."
            )
        if margin is not None and (time := seconds(needed, size.is_shared)) > margin:
            return (
                f"{what} take about {format_bytes(needed)}. At {format_bytes(_RATES[size.is_shared])} a second, saving "
                f"them would take {format_duration(time)}, and only {format_duration(margin)} is kept free before the "
                f"time limit.{rest} Raise that with `%hpc_ddp set --end-margin`."
            )
    return ""


def lacking(manifest: Manifest) -> str:
    names = [each.name for each in manifest.left_out if each.is_training_state or each.cause == "no_space"]
    return f"The automatic save has left out {some(names)}. `%hpc_ddp save` says why." if names else ""
