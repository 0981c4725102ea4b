"""Saves of Hugging Face's Trainer, Lightning's Trainer and Accelerate: how each is made again, and goes on at its step.

A restored training waits under its model. The next `train` or `fit` of that model takes it, through the framework's own
way of resuming from a checkpoint. So it also works where the cell makes a new Trainer.
"""

import contextlib
import dataclasses
import inspect
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch.utils.weak import WeakIdKeyDictionary

from hpc_session.engine import patches
from hpc_session.engine.compat.zero import is_instance, is_zero
from hpc_session.errors import HpcSessionError
from hpc_session.protocol.outcomes import Remark

_LIGHTNING = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")
_CALL = "_hpc_session_call"  # on the object itself, since the arguments may refer back to it
_OF_AN_ACCELERATOR = ("_models", "_optimizers", "_schedulers", "_dataloaders", "_custom_objects", "step", "scaler")
_IS_PAUSED = (
    "This would end the training that is paused. For predictions, call the model itself under `torch.no_grad()`. "
    "`%hpc_ddp resume` goes on with the training, and `%hpc_ddp interrupt` ends it."
)


@dataclasses.dataclass
class TrainerProgress:
    """How far a trainer has got."""

    model: Any  # None while it waits, so that it doesn't keep its model alive
    step: int
    is_finished: bool
    limits: tuple[Any, ...]  # another trainer with the same ones does the same training
    optimizers: list[tuple[list[Any], dict[str, Any]]]  # each one's parameters, and its state
    rest: dict[str, Any]


def is_hugging_face(value: Any) -> bool:
    return is_instance(value, "transformers.trainer", "Trainer")


def is_trainer(value: Any) -> bool:
    return is_hugging_face(value) or any(is_instance(value, module, "Trainer") for module in _LIGHTNING)


def model_of(trainer: Any) -> tuple[str, Any]:
    """Its attribute's name, and itself."""
    name = "model" if is_hugging_face(trainer) else "lightning_module"
    return name, getattr(trainer, name, None)


def parts_of(trainer: Any) -> list[Any]:
    """Those that its progress covers."""
    if is_hugging_face(trainer):
        return [vars(trainer).get(name) for name in ("optimizer", "lr_scheduler", "model_wrapped")]
    return (
        [*trainer.optimizers, *(each.scheduler for each in trainer.lr_scheduler_configs)]
        if "fit_loop" in vars(trainer)
        else []
    )


def _limits(trainer: Any) -> tuple[Any, ...]:
    if is_hugging_face(trainer):
        return trainer.args.max_steps, trainer.args.num_train_epochs, trainer.args.learning_rate
    given = vars(trainer).get(_CALL, (None, {}))[1]  # `fit` changes its own
    return given.get("max_steps"), given.get("max_epochs")


def _with_parameters(optimizer: Any, state: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]], state


class Trainers:
    def __init__(
        self,
        count_from: Callable[[Any, int], None],
        announce: Callable[[int, bool], None],
        is_paused: Callable[[], bool],
        world: Callable[[], int | None],
    ) -> None:
        """`announce(step, goes_on)` is called when a restored model trains, and `count_from(optimizer, steps)` then."""
        self._waiting = WeakIdKeyDictionary()  # each model's `TrainerProgress`
        self._restored = WeakIdKeyDictionary()  # the trainers that the save has brought back
        self._count_from, self._announce, self._is_paused = count_from, announce, is_paused
        self._world = world
        self._running: list[Any] = []  # trainers and their models
        self.stopped: Remark | None = None  # how the one that this cell has left can go on
        self.reset_random_states: Callable[[], None] = lambda: None  # to those of the latest restore

    def adapters(self) -> dict[str, Callable[[Any], None]]:
        def hugging_face(module: Any) -> None:
            _record_calls(module.Trainer, self._world)
            patches.wrap(module.Trainer, "train", self._train)
            patches.wrap(module.Trainer, "evaluate", self._evaluate_unnoticed)

        def lightning(module: Any) -> None:
            _record_calls(module.Trainer, self._world)
            patches.wrap(module.Trainer, "fit", self._fit)
            for name in ("validate", "test", "predict"):
                patches.wrap(module.Trainer, name, self._evaluate)

        return {
            "transformers.trainer": hugging_face,
            "accelerate.accelerator": lambda module: _record_calls(module.Accelerator, self._world),
            **dict.fromkeys(_LIGHTNING, lightning),
        }

    def progress(self, trainer: Any) -> TrainerProgress | None:
        """None before it has trained."""
        if (model := model_of(trainer)[1]) is None:
            return None
        waiting: TrainerProgress | None = self._waiting.get(model)
        if waiting:
            return dataclasses.replace(waiting, model=model)
        return _hugging_face_progress(trainer) if is_hugging_face(trainer) else _lightning_progress(trainer)

    def restore(self, trainer: Any | None, progress: TrainerProgress) -> None:
        """Without a trainer, the user's next one gets it."""
        self._waiting[progress.model] = dataclasses.replace(progress, model=None)
        if trainer is None:
            return
        self._restored[trainer] = True
        if is_hugging_face(trainer):
            trainer.state = type(trainer.state)(**progress.rest["state"])
            if progress.is_finished:  # another `train` begins at step 0, but with this optimizer
                trainer.create_optimizer().load_state_dict(progress.optimizers[0][1])
        else:
            trainer.strategy.connect(progress.model)

    def _take(self, trainer: Any, model: Any, has_own_checkpoint: bool) -> TrainerProgress | None:
        progress: TrainerProgress | None = self._waiting.pop(model, None) if model is not None else None
        if not progress or has_own_checkpoint:
            return None
        if progress.is_finished and (is_hugging_face(trainer) or trainer not in self._restored):
            return None
        goes_on = trainer in self._restored or _limits(trainer) == progress.limits
        self._announce(progress.step, goes_on)
        return progress if goes_on else None

    def _keep_unless_begun(
        self, stack: contextlib.ExitStack, model: Any, progress: TrainerProgress, step: Callable[[], int]
    ) -> None:
        def on_exit(error: Any, *_: Any) -> None:
            if error and step() <= progress.step:
                self._waiting[model] = progress

        stack.push(on_exit)

    def _refuse_if_paused(self, *objects: Any) -> None:
        if self._is_paused() and any(each is other for each in objects for other in self._running):
            raise HpcSessionError(_IS_PAUSED, "paused")

    def _evaluate(self, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        """Lightning ends each of these by unwrapping the model, and moving it to the CPU."""
        self._refuse_if_paused(trainer, *args[:1], kwargs.get("model"))
        return original(trainer, *args, **kwargs)

    def _evaluate_unnoticed(self, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        """A look at a paused training must not use up the patience of its early stopping."""
        is_paused = self._is_paused() and trainer in self._running
        callbacks = trainer.callback_handler.callbacks if is_paused else ()
        watchers = [each for each in callbacks if hasattr(each, "early_stopping_patience_counter")]
        states = [(each, dict(vars(each))) for each in [*watchers, *[trainer.control] * is_paused]]
        try:
            return original(trainer, *args, **kwargs)
        finally:
            for owner, state in states:
                vars(owner).update(state)

    @contextlib.contextmanager
    def _training(self, trainer: Any, model: Any) -> Iterator[None]:
        self._refuse_if_paused(trainer, model)
        outer, self._running = self._running, [*self._running, trainer, *[model] * (model is not None)]
        try:
            yield
        except BaseException:
            self.stopped = _how_to_go_on(trainer)
            raise
        finally:
            self._running = outer

    def _train(self, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        with self._training(trainer, trainer.model):
            return self._train_on(original, trainer, *args, **kwargs)

    def _fit(self, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        with self._training(trainer, args[0] if args else kwargs.get("model")):
            return self._fit_on(original, trainer, *args, **kwargs)

    def _train_on(
        self, original: Any, trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if not (progress := self._take(trainer, model := trainer.model, resume_from_checkpoint is not None)):
            return original(trainer, resume_from_checkpoint, *args, **kwargs)

        def load_weights(*_: Any) -> None:
            if trainer.model is not model:  # `model_init` has made another
                trainer.model.load_state_dict(model.state_dict())

        def load_optimizer(*_: Any) -> None:
            trainer.optimizer.load_state_dict(progress.optimizers[0][1])
            trainer.lr_scheduler.load_state_dict(progress.rest["scheduler"])
            if progress.rest["scaler"] and trainer.accelerator.scaler:
                trainer.accelerator.scaler.load_state_dict(progress.rest["scaler"])
            self._count_from(trainer.optimizer, progress.step)

        loaders: dict[str, Any] = {
            "_load_from_checkpoint": load_weights,
            "_load_optimizer_and_scheduler": load_optimizer,
            "_load_rng_state": lambda *_: self.reset_random_states(),
        }
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            type(trainer.state)(**progress.rest["state"]).save_to_json(os.path.join(folder, "trainer_state.json"))
            stack.enter_context(mock.patch.multiple(trainer, **loaders))
            self._keep_unless_begun(stack, model, progress, lambda: trainer.state.global_step)
            return original(trainer, folder, *args, **kwargs)

    def _fit_on(self, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(trainer, *args, **kwargs)
        given = call.arguments["model"]
        model = getattr(given, "_orig_mod", given)
        if not (progress := self._take(trainer, model, call.arguments.get("ckpt_path") is not None)):
            return original(trainer, *args, **kwargs)
        strategy, states = trainer.strategy, [state for _, state in progress.optimizers]

        def load(*_: Any, **__: Any) -> dict[str, Any]:
            return progress.rest | {"state_dict": model.state_dict(), "optimizer_states": states}

        def load_optimizers(checkpoint: dict[str, Any], original: Any = strategy.load_optimizer_state_dict) -> None:
            original(checkpoint)
            for optimizer in trainer.optimizers:
                self._count_from(optimizer, progress.step // len(trainer.optimizers))

        with contextlib.ExitStack() as stack:
            call.arguments["ckpt_path"] = stack.enter_context(tempfile.NamedTemporaryFile(suffix=".ckpt")).name
            stack.enter_context(
                mock.patch.multiple(strategy, load_checkpoint=load, load_optimizer_state_dict=load_optimizers)
            )
            self._keep_unless_begun(stack, model, progress, lambda: trainer.global_step)
            return original(*call.args, **call.kwargs)


def _is_sharded(trainer: Any) -> bool:
    """In a way that no save can hold."""
    if is_hugging_face(trainer):
        is_older_fsdp = trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version < 2
        return bool(trainer.is_deepspeed_enabled or is_older_fsdp)
    is_plain = type(trainer.strategy).__name__ in ("DDPStrategy", "SingleDeviceStrategy")
    return not is_plain or any(map(is_zero, trainer.optimizers))


def _how_to_go_on(trainer: Any) -> Remark:
    call, loss = ("train()", "begin at step 0") if is_hugging_face(trainer) else ("fit()", "make a new optimizer")
    command = "" if _is_sharded(trainer) else "%hpc_ddp restart --keep"
    remedy = f"run `{command}`, and then call it" if command else "resume from one of its own checkpoints"
    text = f"Another {call} would {loss}. To go on instead, {remedy}. `%hpc_ddp pause` holds a trainer without that."
    return Remark("trainer_stopped", text, command)


def _hugging_face_progress(trainer: Any) -> TrainerProgress | None:
    state, optimizer = trainer.state, trainer.optimizer
    if not state.global_step or optimizer is None:
        return None
    if _is_sharded(trainer):
        raise TypeError(
            "its optimizer is sharded by DeepSpeed or the older FSDP. Use its own checkpoints, with save_steps"
        )
    scaler, scheduler = trainer.accelerator.scaler, trainer.lr_scheduler
    rest = {
        "state": dataclasses.asdict(state),
        "scheduler": scheduler and scheduler.state_dict(),
        "scaler": scaler and scaler.state_dict(),
    }
    is_finished = state.global_step >= state.max_steps or trainer.control.should_training_stop or scheduler is None
    optimizers = [_with_parameters(optimizer, optimizer.state_dict())]
    return TrainerProgress(trainer.model, state.global_step, is_finished, _limits(trainer), optimizers, rest)


def _lightning_progress(trainer: Any) -> TrainerProgress | None:
    if not trainer.global_step or not trainer.optimizers:
        return None
    if _is_sharded(trainer):
        raise TypeError("its strategy shards the training. Use its own checkpoints, with ModelCheckpoint")
    rest = trainer._checkpoint_connector.dump_checkpoint(False)
    optimizers = list(map(_with_parameters, trainer.optimizers, rest.pop("optimizer_states")))
    del rest["state_dict"]
    is_finished = trainer.state.finished
    return TrainerProgress(
        trainer.lightning_module, trainer.global_step, is_finished, _limits(trainer), optimizers, rest
    )


# Making them again


def _record_calls(kind: type, world: Callable[[], int | None]) -> None:
    def construct(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        before = set(vars(self))
        original(self, *args, **kwargs)
        arguments = dict(list(inspect.signature(original).bind(self, *args, **kwargs).arguments.items())[1:])
        vars(self)[_CALL] = kind, arguments, sorted(vars(self).keys() - before), world()

    patches.wrap(kind, "__init__", construct)


def world_of(value: Any) -> int | None:
    """The size of the world that it was made in. None is the session's."""
    return call[3] if (call := vars(value).get(_CALL)) else None


def construction(value: Any, attributes: dict[str, Any]) -> tuple[type, dict[str, Any], dict[str, Any]] | None:
    """The class whose `__init__` makes it, the arguments for that, and the attributes to set besides.

    A subclass's own `__init__` is not run again, since it may wrap the model or prepare the data a second time.
    """
    if not (call := attributes.get(_CALL)):
        return None
    kind, arguments, own, _ = call
    attributes = {name: each for name, each in vars(value).items() if name not in own and name != _CALL}
    if is_hugging_face(value):
        current = inspect.signature(kind.__init__).parameters.keys() & vars(value).keys() - {"model_init"}
        callbacks = [each for each in value.callback_handler.callbacks if _is_users(each, arguments.get("callbacks"))]
        arguments = arguments | {name: vars(value)[name] for name in sorted(current)} | {"callbacks": callbacks}
        attributes = {name: each for name, each in attributes.items() if not name.startswith("_load_")}
        attributes.pop("_tr_loss", None)
        arguments["model_init"], attributes["model_init"] = None, value.model_init
    elif not is_trainer(value):
        attributes |= {name: vars(value)[name] for name in _OF_AN_ACCELERATOR if name in vars(value)}
    return kind, arguments, attributes


def _is_users(callback: Any, given: list[Any] | None) -> bool:
    return not type(callback).__module__.startswith("transformers.") or any(callback is each for each in given or ())


def training_arguments(value: Any) -> dict[str, Any] | None:
    """The fields of TrainingArguments. Its other attributes belong to one rank."""
    if not is_instance(value, "transformers.training_args", "TrainingArguments"):
        return None
    return {
        each.name: getattr(value, each.name)
        for each in dataclasses.fields(value)
        if each.init and each.name != "local_rank"
    }


def has_shared_state(value: Any) -> bool:
    """All of Accelerate's states of one class share their attributes."""
    return any(
        is_instance(value, "accelerate.state", name) for name in ("PartialState", "AcceleratorState", "GradientState")
    )


def with_shared_state(kind: Any) -> Any:
    value = object.__new__(kind)
    value.__dict__ = kind._shared_state
    return value


def refuses_needlessly(value: Any) -> bool:
    """The wrapper of a forward pass in mixed precision."""
    return is_instance(value, "accelerate.utils.operations", "ConvertOutputsToFp32")
