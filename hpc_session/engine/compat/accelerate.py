"""Makes Accelerate, and through it Hugging Face's Trainer, follow the cell's world.

Accelerate keeps one state for the process. Here each world has its own, and an object stays with the one that it was
made in. A rank that is alone gets the state of a plain kernel, with its own GPU.
"""

import copy
import inspect
import os
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from hpc_session.engine import patches
from hpc_session.errors import HpcSessionError
from hpc_session.util.wording import name_world

World = Callable[[], int | None]  # how many processes there are to be, unless it is all ranks
_DEPENDING_ON_THE_WORLD = (
    "prepare", "prepare_model", "prepare_data_loader", "backward", "gather", "gather_for_metrics", "reduce",
    "pad_across_processes",
)  # fmt: skip


class _StateByWorld:
    """In the place of a class's shared dict."""

    def __init__(self, world: World, of_session: dict[str, Any]) -> None:
        self._world = world
        self.states: dict[int | None, dict[str, Any]] = defaultdict(dict, {None: of_session})

    def __get__(self, instance: Any, kind: type) -> dict[str, Any]:
        return self.states[self._world() if instance is None else self.world_of(instance)]

    def world_of(self, instance: Any) -> int | None:
        """The present one for an instance that is new, or a copy."""
        return next((size for size, state in self.states.items() if state is vars(instance)), self._world())


class AccelerateAdapter:
    def __init__(self, world: World, on_cpu: bool) -> None:
        self._world, self._on_cpu = world, on_cpu
        self._is_finding_device = False

    def adapters(self) -> dict[str, Callable[[Any], None]]:
        return {
            "accelerate.state": self._state,
            "accelerate.accelerator": self._accelerator,
            "transformers.training_args": self._arguments,
            "transformers.trainer": lambda module: patches.wrap(module.Trainer, "__init__", _with_own_arguments),
        }

    def _state(self, module: Any) -> None:
        def construct(original: Any, state: Any, cpu: bool = False, **kwargs: Any) -> None:
            original(state, cpu or self._on_cpu, **kwargs)  # unlike Accelerator, it doesn't read ACCELERATE_USE_CPU
            if not self._is_finding_device:
                self._leave_the_group(state)

        for kind in (module.PartialState, module.AcceleratorState, module.GradientState):
            patches.replace(kind, "_shared_state", _StateByWorld(self._world, kind._shared_state))
        patches.wrap(module.PartialState, "__init__", construct)

    def _leave_the_group(self, state: Any) -> None:
        """Only once it has found its device. Without a group, it would take the first GPU, or all of them."""
        if self._world() == 1 and state.distributed_type.startswith("MULTI_"):
            alone = {"num_processes": 1, "process_index": 0, "local_process_index": 0, "backend": None}
            vars(state).update(alone, distributed_type=type(state.distributed_type).NO)

    def _arguments(self, module: Any) -> None:
        def find_device(original: Any, arguments: Any) -> Any:
            self._is_finding_device = True
            try:
                return original(arguments)
            finally:
                self._is_finding_device = False
                if arguments.distributed_state:
                    self._leave_the_group(arguments.distributed_state)

        patches.wrap(module.TrainingArguments._setup_devices, "func", find_device)

    def _accelerator(self, module: Any) -> None:
        def call(original: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
            made_in = vars(module.AcceleratorState)["_shared_state"].world_of(accelerator.state)
            if made_in != self._world():
                raise HpcSessionError(
                    f"This Trainer or Accelerator was made {name_world(made_in)}, and this cell has other ranks. Make "
                    "a new one here, or run the cell as the one that made it.",
                    "other_world",
                )
            return original(accelerator, *args, **kwargs)

        for name in _DEPENDING_ON_THE_WORLD:
            patches.wrap(module.Accelerator, name, call)


def _with_own_arguments(original: Any, *args: Any, **kwargs: Any) -> None:
    """TrainingArguments remember the ranks and the device of the place where they were made."""
    call = inspect.signature(original).bind(*args, **kwargs)
    state = getattr(given := call.arguments.get("args"), "distributed_state", None)
    if state is not None and vars(state) is not type(state)._shared_state:
        call.arguments["args"] = own = copy.copy(given)
        vars(own).pop("_setup_devices", None)
    original(*call.args, **call.kwargs)


def keep_checkpoints_apart(
    rank: int, is_independent: Callable[[], bool], claim: Callable[[str], bool], module: Any
) -> None:
    """Trials that share a folder would overwrite each other's checkpoints, and load them as their own best."""

    def choose_folder(arguments: Any) -> None:
        shared, own = arguments.output_dir, os.path.join(arguments.output_dir, f"rank-{rank}")
        if is_independent() and (os.path.isdir(own) or not claim(shared)):  # the first: as in an earlier cell
            os.makedirs(own, exist_ok=True)
            arguments.output_dir = own
            print(f"Another rank's Trainer writes into {shared}, so this one writes into {own}.", file=sys.stderr)

    def train(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if trainer.args.save_strategy != "no":
            choose_folder(trainer.args)
        return original(trainer, *args, **kwargs)

    def save_model(original: Any, trainer: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        if output_dir is None:
            choose_folder(trainer.args)
        return original(trainer, output_dir, *args, **kwargs)

    patches.wrap(module.Trainer, "train", train)
    patches.wrap(module.Trainer, "save_model", save_model)
