"""`doctor --probe`: has a tiny job run, and passes on what it finds, without secrets."""

import os
import pickle
import re
import secrets
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from hpc_session.client import env_watcher
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import probe_link
from hpc_session.protocol.request import Request
from hpc_session.schedulers.choice import make_plan, this_site
from hpc_session.settings import config
from hpc_session.storage import records

_MINUTES = 10
_SECRET_NAME = re.compile("TOKEN|SECRET|PASSW|KEY|CREDENTIAL|JWT|AUTH", re.IGNORECASE)


def tiny_request(options: Mapping[str, Any]) -> Request:
    """The user's settings, with one GPU for some minutes unless the call asks for more."""
    size = {} if {"gpus", "cpu_ranks", "nodes", "gpus_per_node", "hosts"} & options.keys() else {"gpus": 1}
    request = config.resolve({**options, **size}, config.read_files()).request
    if not request.world_size and request.nodes:
        request = replace(request, gpus=request.nodes)
    return request if "time" in options else replace(request, time=min(request.time or 60 * _MINUTES, 60 * _MINUTES))


def lines(request: Request) -> Iterator[probe_link.Line]:
    token = secrets.token_hex(3)
    folder = records.root().with_name("probes") / token
    try:
        plan = make_plan(request, this_site(), folder, os.getcwd(), f"hpc-ddp-{token}", module=probe_link.MODULE)
    except HpcSessionError as error:
        yield "probe", str(error), "Change the options, and probe again."
        return
    yield "probe", plan.choice.rstrip("."), ""
    try:
        folder.mkdir(0o700, parents=True)
    except OSError as error:
        raise HpcSessionError(
            f"Cannot make {folder}: {error.strerror}. Point HPC_DDP_HOME elsewhere.", "file"
        ) from None
    argv, pipe = [sys.executable, "-P", "-m", "hpc_session.coordinator.site_probe"], subprocess.PIPE
    with subprocess.Popen(
        argv,
        stdin=pipe,
        stdout=pipe,
        stderr=subprocess.STDOUT,
        cwd=folder,
        env=env_watcher.variables(),
        start_new_session=True,
    ) as process:
        assert process.stdin and process.stdout
        process.stdin.write(pickle.dumps((plan, folder)))
        process.stdin.flush()
        for line in process.stdout:
            is_finding = line.startswith(b'["')
            yield (
                msgspec.json.decode(line, type=probe_link.Line)
                if is_finding
                else ("log", line.decode(errors="replace").rstrip(), "")
            )
    if process.returncode:
        yield "probe", f"it failed with status {process.returncode}", "Please report this."


def without_secrets(text: str, request: Request, env: Mapping[str, str]) -> str:
    """Leaves out --setup's commands, the variables that options assign or that look secret, and the home."""
    assigned = re.compile(r"""(?<![\w-])\w+=(?:"([^"]*)"|'([^']*)'|([^\s;,]+))""")
    own = [*request.setup, *request.extra, *request.directives]
    values = ["".join(parts) for each in own for parts in assigned.findall(each)]
    values += [pair.partition("=")[2] for pair in request.env]
    values += [value for name, value in env.items() if _SECRET_NAME.search(name)]
    values += [word for command in request.setup for word in re.findall(r"[\w-]{20,}", command)]  # as after `login`
    for secret in sorted((value for value in (*request.setup, *values) if len(value) >= 6), key=len, reverse=True):
        text = text.replace(secret, "(left out)")
    text = re.sub(r"(?<=://)[^\s/@]+@", "(left out)@", text)
    return re.sub(rf"{re.escape(str(Path.home()))}\b", "~", text) if Path.home().name else text
