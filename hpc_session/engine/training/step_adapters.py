"""Tells the observer of the steps and iterations of pipelines, DeepSpeed and Accelerate."""

from collections.abc import Callable
from typing import Any

from hpc_session.engine import patches, switches
from hpc_session.engine.compat import frameworks
from hpc_session.engine.training.objects.object_registry import has
from hpc_session.engine.training.observer import Observer
from hpc_session.engine.training.steps import Listener


def for_modules(observer: Observer) -> dict[str, Callable[[Any], None]]:
    """Each is applied when the user imports its module."""

    def begin_pipeline_step(original: Any, schedule: Any, *args: Any, **kwargs: Any) -> Any:
        frameworks.forget_losses(schedule)
        return original(schedule, *args, **kwargs)

    def pipelines(module: Any) -> None:
        for kind in (module.PipelineScheduleSingle, module.PipelineScheduleMulti):
            patches.wrap(kind, "step", begin_pipeline_step)

    def zero_step(original: Any, zero: Any, *args: Any, **kwargs: Any) -> Any:
        groups = zero.optimizer.param_groups
        try:
            return observer.steps.run_step(zero.optimizer, lambda: original(zero, *args, **kwargs))
        finally:
            zero.optimizer.param_groups = groups  # it steps one at a time, and an error would lose the others

    def deepspeed(module: Any) -> None:
        if switches.is_on("training"):
            patches.wrap(module.DeepSpeedZeroOptimizer, "step", zero_step)
        observer.registry.watch(module.DeepSpeedEngine, has("micro_steps"))
        observer.iterations.resets[module.DeepSpeedEngine] = frameworks.reset_deepspeed

    def accelerate(module: Any) -> None:
        observer.registry.watch(module.Accelerator, has("step"))
        observer.iterations.resets[module.Accelerator] = _forget_batches
        observer.steps.listeners.append(accumulation := _Accumulation(observer, module.Accelerator))
        observer.iterations.is_in_a_step = accumulation.is_in_a_step

    return {
        "torch.distributed.pipelining.schedules": pipelines,
        "deepspeed.runtime.engine": deepspeed,
        "accelerate.accelerator": accelerate,
    }


class _Accumulation(Listener):
    """Accelerate counts a step's batches itself."""

    def __init__(self, observer: Observer, kind: type) -> None:
        self._observer, self._kind = observer, kind
        self.begin_cell()

    def begin_cell(self) -> None:
        self._at_cell = {id(each): each.step for each in self._observer.registry.all(self._kind)}

    def is_in_a_step(self) -> bool:
        """Only one that this cell has worked on."""
        steps = self._observer.steps
        return any(
            (steps.backwards or each.step != self._at_cell.get(id(each), 0))
            and (steps.backwards > steps.backwards_at_step or each.step % each.gradient_accumulation_steps)
            for each in self._observer.registry.all(self._kind)
            if each.gradient_accumulation_steps > 1
        )


def _forget_batches(accelerator: Any) -> bool:
    accelerator.step = 0  # as it does itself at the end of an epoch
    return True
