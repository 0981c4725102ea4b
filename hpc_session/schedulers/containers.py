"""Images and mounts, in the spelling of Apptainer and of pyxis."""

import os
import re
import shlex
from pathlib import Path

from msgspec.structs import replace

from hpc_session.errors import HpcSessionError
from hpc_session.protocol.request import Request

_EITHER_RUNTIME = '"$(type -P apptainer || type -P singularity || echo apptainer)"'
_SHADOWING = ("PYTHONPATH", "PYTHONNOUSERSITE")


def uses_pyxis(request: Request) -> bool:
    return bool(request.container) and request.container_runtime == "pyxis"


def uses_apptainer(request: Request) -> bool:
    return bool(request.container) and request.container_runtime not in ("pyxis", "kubernetes")


def resolve(request: Request, cwd: str) -> Request:
    """Makes an image's file absolute, and refuses one that is missing. Plain hosts have their own files."""
    name = request.container
    if not name or request.hosts or "://" in name or request.container_runtime == "kubernetes":
        return request
    path = Path(cwd, os.path.expanduser(name))
    if not os.path.exists(path):
        if not name.startswith(("~", ".", "/")) and not name.endswith((".sif", ".sqsh")):
            return request  # a registry's
        if not name.startswith("/") or os.path.isdir(path.parent):  # only the nodes may have another folder
            raise HpcSessionError(f"The image {path} does not exist. Check --container.", "file")
    return replace(request, container=str(path))


def image(request: Request) -> str:
    """An image's name as Docker spells it, in the runtime's own spelling. Anything else is left as it is."""
    name = request.container or ""
    bare = name.removeprefix("docker://")
    registry = re.match(r"([\w-]+(?:[.:][\w-]+)+)/(?!.*(?:#|\.sif$|\.sqsh$))(.+)", bare)
    if request.container_runtime != "pyxis":
        return f"docker://{bare}" if registry and ":" in registry[2] else name  # without a tag it may be a folder
    return bare if not registry else registry[2] if registry[1] == "docker.io" else f"{registry[1]}#{registry[2]}"


def quote_path(path: str) -> str:
    """`~` is left to the node."""
    return "~/" + shlex.quote(path[2:]) if path.startswith("~/") else shlex.quote(path)


def shield(request: Request) -> list[str]:
    """Shell lines. Apptainer passes on the host's home and PYTHONPATH, whose packages would hide the image's."""
    asked = [f"export {shlex.quote(pair)}" for pair in request.env if pair.partition("=")[0] in _SHADOWING]
    return ["unset PYTHONPATH; export PYTHONNOUSERSITE=1", *asked] if uses_apptainer(request) else []


def apptainer(request: Request, cwd: str) -> str:
    """Shell text that runs the command after it in the image."""
    binds = ["--bind", cwd]
    if re.search(r'[,:"\\]', cwd):  # --bind would split it; --mount is a line of CSV
        quoted = cwd.replace('"', '""')
        binds = ["--mount", f'type=bind,"src={quoted}","dst={quoted}"']
    binds += [word for mount in request.mount for word in ("--bind", mount)]
    runtime = _EITHER_RUNTIME if request.container_runtime == "apptainer" else request.container_runtime
    gpus = "" if request.cpu_ranks else '"$([ -e /dev/kfd ] && echo --rocm || echo --nv)" '
    return f"{runtime} exec {gpus}{shlex.join(binds)} {quote_path(image(request))}"


def pyxis_options(request: Request, *folders: str) -> list[str]:
    for folder in folders:
        if re.search("[,:]", folder):
            raise HpcSessionError(
                f"pyxis cannot mount {folder}, whose name has a comma or a colon. Rename it.", "unsupported"
            )
    mounts = [mount if ":" in mount else f"{mount}:{mount}" for mount in (*folders, *request.mount)]
    return [f"--container-image={image(request)}", f"--container-mounts={','.join(dict.fromkeys(mounts))}"]
