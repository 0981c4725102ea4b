"""The process-wide settings that a script begins without, and leaves as it found them."""

import builtins
import contextlib
import functools
import logging
import multiprocessing
import os
import random
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy
import torch

from hpc_session.engine import faults, sources, switches
from hpc_session.engine.compat import frameworks, scripts
from hpc_session.engine.compat.frameworks import set_accelerate_aside

_PART, _CONSEQUENCE = "reset around a script", "One run may affect the next: use `%hpc_ddp run --fresh`."

_ATTENTIONS = ("flash", "mem_efficient", "math", "cudnn")
_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)


class Setting(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]

    def put(self, value: Any) -> None:
        if self.get() != value:  # setting some of torch's has side effects
            self.set(value)


def _attribute(owner: object, name: str) -> Setting:
    return Setting(functools.partial(getattr, owner, name), functools.partial(setattr, owner, name))


def _contents(entries: dict[Any, Any]) -> Setting:
    def put(wanted: dict[Any, Any]) -> None:
        entries.clear()
        entries.update(wanted)

    return Setting(entries.copy, put)


def _settings() -> list[Setting]:
    # torch has two ways to choose float32's precision, and reading the older fails once the newer has been used.
    cudnn, cuda = torch.backends.cudnn, torch.backends.cuda
    owners = (torch.backends, cuda.matmul, *(getattr(cudnn, part, None) for part in ("conv", "rnn")))
    return [
        Setting(torch.is_grad_enabled, torch.set_grad_enabled),
        Setting(torch.get_default_dtype, torch.set_default_dtype),
        Setting(torch.get_default_device, lambda d: torch.set_default_device(None if d.type == "cpu" else d)),
        Setting(
            lambda: (
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ),
            lambda mode: torch.use_deterministic_algorithms(mode[0], warn_only=mode[1]),
        ),
        *(Setting(getattr(cuda, f"{kind}_sdp_enabled"), getattr(cuda, f"enable_{kind}_sdp")) for kind in _ATTENTIONS),
        *(
            Setting(functools.partial(get, kind), functools.partial(put, kind))
            for kind in ("cpu", "cuda")
            for get, put in (
                (torch.is_autocast_enabled, torch.set_autocast_enabled),
                (torch.get_autocast_dtype, torch.set_autocast_dtype),
            )
        ),
        *map(_contents, scripts.global_tables() if switches.is_on("scripts") else ()),
        Setting(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        Setting(torch.get_num_threads, torch.set_num_threads),
        Setting(_or(torch.get_float32_matmul_precision, "high"), torch.set_float32_matmul_precision),
        Setting(_or(lambda: cudnn.allow_tf32, False), _attribute(cudnn, "allow_tf32").set),
        *(_attribute(owner, "fp32_precision") for owner in owners if hasattr(owner, "fp32_precision")),
        *(_attribute(cudnn, name) for name in ("enabled", "benchmark", "deterministic")),
        Setting(
            lambda: multiprocessing.get_start_method(allow_none=True),
            lambda method: multiprocessing.set_start_method(method, force=True),
        ),
        *(_attribute(sys, name) for name in ("stdout", "stderr", "excepthook")),
        _attribute(builtins, "print"),
        Setting(lambda: logging.root.manager.disable, logging.disable),
        *(Setting(functools.partial(signal.getsignal, n), functools.partial(signal.signal, n)) for n in _SIGNALS),
    ]


def _or(get: Callable[[], Any], otherwise: object) -> Callable[[], Any]:
    def attempt() -> Any:
        with contextlib.suppress(RuntimeError):
            return get()
        return otherwise

    return attempt


class ProcessState:
    def __init__(self, device: torch.device) -> None:
        self._device, self._settings = device, _settings()
        self._at_start = [setting.get() for setting in self._settings]

    @contextlib.contextmanager
    def as_at_start(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            with faults.guard(_PART, _CONSEQUENCE):
                for setting, first in zip(self._settings, self._at_start, strict=True):
                    undo.callback(_safely, setting.put, setting.get())
                    setting.put(first)
                undo.callback(_safely, _restore_env, dict(os.environ))
                undo.enter_context(warnings.catch_warnings())
                undo.enter_context(_fresh_randomness(self._device))
                for set_aside in (
                    _set_loggers_aside,
                    set_accelerate_aside,
                    _set_deepspeed_aside,
                    frameworks.note_resolvers,
                ):
                    undo.callback(_safely, set_aside())
                undo.callback(_safely, _forget_compiled)
            yield


def _safely(step: Callable[..., object], *args: Any) -> None:
    with faults.guard(_PART, _CONSEQUENCE):
        step(*args)


def _restore_env(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)


@contextlib.contextmanager
def _fresh_randomness(device: torch.device) -> Iterator[None]:
    before = random.getstate(), numpy.random.get_state()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        random.seed()
        numpy.random.seed()
        torch.manual_seed(int.from_bytes(os.urandom(7)))
        try:
            yield
        finally:
            random.setstate(before[0])
            numpy.random.set_state(before[1])


def _loggers() -> list[logging.Logger]:
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(logger for logger in named if isinstance(logger, logging.Logger))]


def _is_a_librarys(logger: logging.Logger) -> bool:
    """A library gives its logger a handler only once."""
    top = logger.name.partition(".")[0]
    module = sys.modules.get(top) or sys.modules.get(top.lower())
    return top != "__main__" and sources.is_library(sources.file_of(module))


def _set_loggers_aside() -> Callable[[], None]:
    before = {each: (list(each.handlers), each.level, each.propagate, each.disabled) for each in _loggers()}

    def reset(logger: logging.Logger) -> None:
        logger.handlers, logger.propagate, logger.disabled = [], True, False
        logger.setLevel(logging.WARNING if logger is logging.root else logging.NOTSET)

    def restore() -> None:
        for logger in _loggers():
            is_librarys = _is_a_librarys(logger)
            for handler in set(logger.handlers).difference(before[logger][0] if logger in before else ()):
                if not is_librarys or isinstance(handler, logging.FileHandler):
                    logger.removeHandler(handler)
                    handler.close()
            if logger in before and not is_librarys:
                logger.handlers, level, logger.propagate, logger.disabled = before[logger]
                logger.setLevel(level)
            elif not is_librarys:
                reset(logger)

    for logger in before:
        if not _is_a_librarys(logger):
            reset(logger)
    return restore


def _set_deepspeed_aside() -> Callable[[], object]:
    return functools.partial(frameworks.swap_deepspeed_groups, frameworks.swap_deepspeed_groups({}))


def _forget_compiled() -> None:
    """Its caches hold the script's models, and count towards a limit of recompilations."""
    if not switches.is_on("scripts") or scripts.has_compiled():
        torch.compiler.reset()
