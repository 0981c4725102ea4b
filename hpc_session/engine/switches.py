"""Which of the capabilities are on in this rank. The rank goes on without one that fails, and the user is told."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Mapping

from hpc_session.engine import faults, patches
from hpc_session.protocol import capabilities

_off: set[str] = set()
_irrelevant: set[str] = set()


def begin(problems: Mapping[str, str], on_gpu: bool, has_training_hooks: bool) -> None:
    """`problems` are those that the proofs have found."""
    _irrelevant.update(name for name, each in capabilities.CAPABILITIES.items() if each.is_for_gpus and not on_gpu)
    if not has_training_hooks:
        _off.update(capabilities.with_dependents(["training"]))
    for name, problem in problems.items():
        switch_off(name, problem)


def is_on(name: str) -> bool:
    return name not in _off and name not in _irrelevant


def summary() -> str:
    return ", ".join(sorted(_off)) or "none"


def switch_off(name: str, problem: str) -> None:
    for each in filter(is_on, capabilities.with_dependents([name]) if is_on(name) else ()):
        _off.add(each)
        faults.tell(each, capabilities.describe(each, problem if each == name else ""))


@contextlib.contextmanager
def guard(name: str, kinds: tuple[type[Exception], ...] = (Exception,)) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        faults.log(traceback.format_exc())
        switch_off(name, faults.summary(error))


def install(name: str, action: Callable[[], object]) -> None:
    """Makes a capability's patches, all or none."""
    if is_on(name):
        with guard(name), patches.transaction():
            action()
