"""Tells the observer of the steps and iterations of pipelines, DeepSpeed and Accelerate."""

from collections.abc import Callable
from typing import Any

from hpc_session.engine import patches, switches
from hpc_session.engine.compat import frameworks
from hpc_session.engine.training.objects.object_registry import has
from hpc_session.engine.training.observer import Observer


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
        observer.iterations.is_in_a_step = lambda: any(map(has_begun_step, observer.registry.all(module.Accelerator)))

    def has_begun_step(accelerator: Any) -> bool:
        steps, batches = observer.steps, accelerator.gradient_accumulation_steps
        is_accumulating = steps.backwards > steps.backwards_at_step
        return batches > 1 and bool(steps.backwards) and (is_accumulating or bool(accelerator.step % batches))

    return {
        "torch.distributed.pipelining.schedules": pipelines,
        "deepspeed.runtime.engine": deepspeed,
        "accelerate.accelerator": accelerate,
    }


def _forget_batches(accelerator: Any) -> bool:
    accelerator.step = 0  # as it does itself at the end of an epoch
    return True
