"""torch's process-wide state that has no public getter."""

import re
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook

from hpc_session.engine.compat import require


def global_tables() -> list[dict[Any, Any]]:
    """The hooks for all modules, and the options for printing."""
    hooks = [each for name, each in vars(torch.nn.modules.module).items() if re.match("_global_.*_hooks$", name)]
    return [*hooks, vars(torch._tensor_str.PRINT_OPTS)]


def has_compiled() -> bool:
    return bool(torch._dynamo.convert_frame.input_codes.seen)


def prove() -> None:
    before = list(map(dict, global_tables()))
    with register_module_forward_hook(print):
        torch.set_printoptions(precision=9)
        changed = sum(old != new for old, new in zip(before, global_tables(), strict=True))
    require(changed == 2 and not has_compiled(), "torch keeps its settings elsewhere")
