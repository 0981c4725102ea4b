"""Which GPUs a process may use, from the visibility variables and the driver's list."""

import re
from collections.abc import Mapping, Sequence

from msgspec import Struct

VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


class Gpu(Struct, frozen=True, omit_defaults=True):
    token: str  # what selects it in a visibility variable
    uuid: str | None = None  # None without a driver
    name: str | None = None
    busy: bool = False
    is_slice: bool = False  # a MIG instance


def entries(value: str) -> list[str]:
    """The entries that CUDA honours: an invalid one ends the list, and a repeated one voids it."""
    found: list[str] = []
    by_uuid = value.strip().startswith(("GPU-", "MIG-"))
    for part in value.split(","):
        match = re.match(r"(?:GPU|MIG)-\S+" if by_uuid else r"\d{1,9}", part.strip())
        if not match:
            break
        entry = match[0] if by_uuid else str(int(match[0]))
        if entry in found:
            return []
        found.append(entry)
    return found


def _select(value: str | None, gpus: Sequence[Gpu] | None) -> list[Gpu] | None:
    if value is None:
        return None if gpus is None else list(gpus)
    if gpus is None:
        return [Gpu(entry, is_slice=entry.startswith("MIG-")) for entry in entries(value)]
    chosen: list[Gpu] = []
    for entry in entries(value):
        matches = [gpu for gpu in gpus if gpu.token == entry or (gpu.uuid or "").startswith(entry)]
        if not matches and entry.startswith("MIG-"):  # the older MIG-<GPU>/<gi>/<ci> form
            matches = [Gpu(entry, is_slice=True)]
        if len(matches) != 1:
            break
        chosen.append(Gpu(entry, matches[0].uuid, matches[0].name, matches[0].busy, matches[0].is_slice))
    return chosen


def visible(env: Mapping[str, str], installed: Sequence[Gpu] | None, amd: bool = False) -> list[Gpu]:
    """The GPUs in the order of `cuda:0`, `cuda:1`, ... `installed` is None where no driver answers."""
    cuda, hip, rocr = (env.get(name) for name in VISIBILITY_VARIABLES)
    if amd or (installed is None and cuda is None):
        # ROCR filters first and renumbers; HIP then picks from what is left.
        left = _select(rocr, installed)
        if left is not None:
            left = [Gpu(str(index), gpu.uuid, gpu.name, gpu.busy) for index, gpu in enumerate(left)]
        return _select(hip if hip is not None else cuda, left) or []
    if cuda is None and installed is not None:
        return [gpu for gpu in installed if not gpu.is_slice] or list(installed)
    return _select(cuda, installed) or []
