"""Makes Accelerate, and through it Hugging Face's Trainer, follow the cell's world.

Accelerate keeps one state for the process. Here each world has its own, and an object stays with the one that it was
made in. A rank that is alone gets the state of a plain kernel, with its own GPU.
"""

import copy
import functools
import inspect
import os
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


def is_of_one_rank(state: Any) -> bool:
    shared = inspect.getattr_static(type(state), "_shared_state")
    return isinstance(shared, _StateByWorld) and shared.world_of(state) == 1


class AccelerateAdapter:
    def __init__(self, world: World, on_cpu: bool) -> None:
        self._world, self._on_cpu = world, on_cpu
        self._is_finding_device = False

    def adapters(self) -> dict[str, Callable[[Any], None]]:
        return {
            "accelerate.state": self._state,
            "accelerate.accelerator": self._accelerator,
            "transformers.training_args": self._arguments,
            "transformers.pipelines.base": self._pipelines,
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

        if isinstance(cached := module.TrainingArguments._setup_devices, property):  # up to transformers 4.56
            assert cached.fget
            getter = functools.update_wrapper(functools.partial(find_device, cached.fget), cached.fget)
            patches.replace(module.TrainingArguments, "_setup_devices", type(cached)(getter))
        else:
            patches.wrap(cached, "func", find_device)

    def _pipelines(self, module: Any) -> None:
        # Beside any process group it leaves the model where it is, whatever device it is given.
        def construct(original: Any, pipeline: Any, *args: Any, **kwargs: Any) -> None:
            original(pipeline, *args, **kwargs)
            asked, model = kwargs.get("device"), pipeline.model
            is_placed = model.device.type != "cpu" or getattr(model, "hf_device_map", None)
            if self._world() == 1 and not (self._on_cpu or is_placed or asked == -1):
                pipeline.device = model.to("cuda" if asked is None else asked).device

        patches.wrap(module.Pipeline, "__init__", construct)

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
        for name in ("_setup_devices", "__cached__setup_devices"):
            vars(own).pop(name, None)
        own.device  # type: ignore[union-attr]  # noqa: B018  # later, it would reset the Trainer's Accelerator
    original(*call.args, **call.kwargs)


def keep_checkpoints_apart(own_folder: Callable[[str], str], module: Any) -> None:
    def train(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if trainer.args.save_strategy != "no":
            trainer.args.output_dir = own_folder(trainer.args.output_dir)
        return original(trainer, *args, **kwargs)

    def save_model(original: Any, trainer: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        if output_dir is None:
            trainer.args.output_dir = own_folder(trainer.args.output_dir)
        elif not kwargs.get("_internal_call"):
            output_dir = own_folder(os.fspath(output_dir))
        return original(trainer, output_dir, *args, **kwargs)

    patches.wrap(module.Trainer, "train", train)
    patches.wrap(module.Trainer, "save_model", save_model)
