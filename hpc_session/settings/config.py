"""Configuration files, and the request that results from them and the user's options."""

import os
import stat
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from hpc_session.errors import HpcSessionError, nearest
from hpc_session.protocol.request import CHANGEABLE, MAX_RANKS, MAX_RANKS_PER_GPU, Request
from hpc_session.schedulers.catalog import FALLBACK, FOR_HOSTS
from hpc_session.settings.options import convert
from hpc_session.util.units import format_duration

MAX_FILE = 1_000_000
CALL = "this call"
_GPU_SHAPE = ("gpus", "gpus_per_node", "gpu_type", "ranks_per_gpu")


@dataclass
class File:
    path: str
    defaults: dict[str, Any] = field(default_factory=dict)
    profiles: dict[str, dict[str, Any]] = field(default_factory=dict)


@dataclass
class Settings:
    request: Request
    auto: bool
    no_wait: bool
    dry_run: bool


def read_files(folder: Path | None = None) -> list[File]:
    """The files in force for a notebook in `folder`, weakest first."""
    home = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser()
    paths = [Path("/etc/hpc-session/config.toml"), home / "hpc-session/config.toml"]
    paths = [path for path in (*paths, (folder or Path.cwd()) / "hpc-session.toml") if os.path.exists(path)]
    if named := os.environ.get("HPC_DDP_CONFIG"):
        paths.append(Path(named).expanduser())
    return [parse_file(_read(path), str(path)) for path in paths]


def _read(path: Path) -> bytes:
    try:
        info = path.stat()
        if not (stat.S_ISREG(info.st_mode) or stat.S_ISCHR(info.st_mode)):
            raise HpcSessionError(
                f"{path} is not a file. Point HPC_DDP_CONFIG at a TOML file, or remove it.", "configuration"
            )
        # It can name commands to run, so a stranger's file in a folder such as /tmp must not count.
        if info.st_uid not in (0, os.getuid()) and path.parent.stat().st_mode & stat.S_IWOTH:
            raise HpcSessionError(
                f"{path} is another user's, in a folder that anyone can write. Work elsewhere.", "configuration"
            )
        with path.open("rb") as file:
            return file.read(MAX_FILE + 1)
    except OSError as error:
        raise HpcSessionError(
            f"Cannot read {path}: {error.strerror}. Check it and HPC_DDP_CONFIG.", "configuration"
        ) from None


def parse_file(data: bytes, path: str) -> File:
    if len(data) > MAX_FILE:
        raise HpcSessionError(
            f"{path} is over 1 MB, the limit for a configuration file. Is it the right file?", "configuration"
        )
    try:
        document = tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise HpcSessionError(f"{path} is not UTF-8 text. Save it as UTF-8.", "configuration") from None
    except (ValueError, RecursionError) as error:
        raise HpcSessionError(
            f'{path} is not valid TOML: {error}. Text needs straight quotes, as in time = "1h". If you copied that '
            "line from slides, type its quotes and spaces again.",
            "configuration",
        ) from None
    file = File(path)
    tables = _tables(document, path)
    for name in tables.keys() - {"defaults", "profiles"}:
        hint = nearest(name, ("defaults", "profiles"))
        raise HpcSessionError(
            f"{path}: unknown table [{name}]. Use [defaults] or [profiles.NAME].{hint}", "configuration"
        )
    file.defaults = convert(tables.get("defaults", {}), f"{path} [defaults]")
    for name, table in _tables(tables.get("profiles", {}), path).items():
        file.profiles[name] = convert(table, f"{path} [profiles.{name}]")
    return file


def _tables(document: dict[str, Any], path: str) -> dict[str, dict[str, Any]]:
    tables: dict[str, dict[str, Any]] = {}
    for name, table in document.items():
        if not isinstance(table, dict):
            raise HpcSessionError(
                f"{path}: {name} must stand under a [defaults] or [profiles.NAME] line.", "configuration"
            )
        if tables.setdefault(name.lower(), table) is not table:
            raise HpcSessionError(f"{path}: the table {name} appears twice. Merge them.", "configuration")
    return tables


def layered(options: Mapping[str, Any], files: Sequence[File]) -> dict[str, tuple[Any, str]]:
    """Each value in force, and where it came from."""
    given = convert(options)
    named = [layer["profile"] for layer in (*(file.defaults for file in files), given) if "profile" in layer]
    profile = named[-1].lower() if named else None
    known = sorted({name for file in files for name in file.profiles})
    if profile and profile not in known:
        choices = f"The profiles are: {', '.join(known)}." if known else "Define it in ./hpc-session.toml."
        raise HpcSessionError(f"There is no profile {profile}.{nearest(profile, known)} {choices}", "configuration")
    # A profile was chosen by name, so it outranks every file's defaults.
    layers = [(file.defaults, file.path) for file in files]
    layers += [(f.profiles[profile], f"{f.path} [profiles.{profile}]") for f in files if profile in f.profiles]
    sources: dict[str, tuple[Any, str]] = {}
    for layer, source in (*layers, (given, CALL)):
        for key in displaced(layer):
            sources.pop(key, None)
        for key, value in layer.items():
            earlier = sources[key][0] if key in ("env", "pod_template") and key in sources else None
            sources[key] = (earlier + value if earlier else value, source)
    return sources


def resolve(options: Mapping[str, Any], files: Sequence[File]) -> Settings:
    sources = layered(options, files)
    given = {key for key, (_, source) in sources.items() if source == CALL}
    values = {key: value for key, (value, _) in sources.items() if key != "profile"}
    auto, no_wait, dry_run = (values.pop(key, False) for key in ("auto", "no_wait", "dry_run"))
    if "cpu_ranks" in given and not given & {"scheduler", "hosts", "nodes"}:
        values.update(scheduler=FALLBACK.name, hosts=(), nodes=None)
    return Settings(_complete(values), auto, no_wait, dry_run)


def within_limits(request: Request, files: Sequence[File]) -> Request:
    """For an earlier session's."""
    limits = {key: value for key, (value, _) in layered({}, files).items() if key in ("max_gpus", "max_time")}
    values = {key: value for key, value in asdict(request).items() if value != getattr(Request(), key)}
    values.pop("start_timeout_given", None)
    return _complete(values | limits) if limits else request


def displaced(layer: Mapping[str, Any]) -> list[str]:
    """Earlier keys that would contradict this layer's shape."""
    keys: list[str] = []
    if "cpu_ranks" in layer:
        keys += _GPU_SHAPE
    if "gpus" in layer or "gpus_per_node" in layer:
        keys.append("cpu_ranks")
    if "gpus" in layer:
        keys.append("gpus_per_node" if "nodes" in layer else "nodes")
    elif "nodes" in layer and "gpus_per_node" in layer:
        keys.append("gpus")
    return keys


def _complete(values: dict[str, Any]) -> Request:
    _complete_shape(values)
    if values.get("rehearse"):
        values = _rehearsal(values)
    if (cap := values.get("max_gpus")) and not values.get("cpu_ranks"):
        if not values.get("gpus"):
            raise HpcSessionError(
                f"The configuration allows at most {cap} GPUs. Say how many, as in --gpus {cap}.", "limit"
            )
        if values["gpus"] > cap:
            raise HpcSessionError(
                f"{values['gpus']} GPUs are more than the configuration allows. Use --gpus {cap}.", "limit"
            )
    if (cap := values.get("max_time")) and values.setdefault("time", cap) > cap:
        asked, most = format_duration(values["time"]), format_duration(cap)
        raise HpcSessionError(
            f"--time {asked} is longer than the {most} that the configuration allows. Ask for less.", "limit"
        )
    ahead = {"--end-margin": values.get("end_margin"), "--signal": values.get("signal", ("", None))[1]}
    for option, seconds in ahead.items():
        if seconds and seconds >= values.get("time", float("inf")):
            raise HpcSessionError(
                f"{option} is {format_duration(seconds)} before the time limit, and --time is only "
                f"{format_duration(values['time'])}. Lower the first, or raise --time.",
                "usage",
            )
    return Request(**values, start_timeout_given="start_timeout" in values)


def _complete_shape(values: dict[str, Any]) -> None:
    hosts, scheduler = values.get("hosts"), values.get("scheduler", "auto")
    if hosts and scheduler not in ("auto", FOR_HOSTS.name):
        raise HpcSessionError(
            f"--hosts launches by {FOR_HOSTS.title}, but --scheduler is {scheduler}. Drop one of them.", "usage"
        )
    if scheduler == FOR_HOSTS.name and not hosts:
        raise HpcSessionError(f"--scheduler {scheduler} needs hosts. Add --hosts a,b.", "usage")
    if hosts:
        values["scheduler"] = FOR_HOSTS.name
        if values.setdefault("nodes", len(hosts)) != len(hosts):
            raise HpcSessionError(
                f"--nodes is {values['nodes']}, but --hosts names {len(hosts)}. Drop --nodes.", "usage"
            )
    gpus, nodes, each = (values.get(key) for key in ("gpus", "nodes", "gpus_per_node"))
    if values.get("cpu_ranks") and any(key in values for key in _GPU_SHAPE):
        raise HpcSessionError(
            "--cpu-ranks asks for no GPUs. Drop it, or use --gpus N --device cpu to hold GPUs.", "usage"
        )
    if gpus and nodes and each and nodes * each != gpus:
        raise HpcSessionError(
            f"--nodes {nodes} with --gpus-per-node {each} makes {nodes * each} GPUs, but --gpus is {gpus}. "
            "Give two of the three.",
            "usage",
        )
    if each and not gpus:
        gpus = values["gpus"] = each * (nodes or 1)
    if gpus and each and not nodes:
        values["nodes"] = -(-gpus // each)
    ranks = gpus or values.get("cpu_ranks")
    if ranks and nodes and nodes > ranks:
        raise HpcSessionError(f"{nodes} nodes for {ranks} ranks would leave some empty. Ask for fewer nodes.", "usage")
    if (sharing := values.get("ranks_per_gpu", 1)) > MAX_RANKS_PER_GPU:
        raise HpcSessionError(
            f"--ranks-per-gpu {sharing} is too many, since each rank takes its own part of the GPU's memory. Ask for "
            f"at most {MAX_RANKS_PER_GPU}, or use --cpu-ranks.",
            "limit",
        )
    if ranks and ranks * sharing > MAX_RANKS:
        raise HpcSessionError(
            f"{ranks * sharing} ranks are more than a session supports. Ask for at most {MAX_RANKS}.", "limit"
        )


def _rehearsal(values: dict[str, Any]) -> dict[str, Any]:
    """The same number of ranks on this machine's CPUs, without what only a cluster has."""
    kept: tuple[str, ...] = ("rehearse", "env", "name", "start_timeout", "report_to", "training_hooks", *CHANGEABLE)
    kept += ("autosave", "autosave_every", "save_dir")
    sharing = values.get("ranks_per_gpu", 1)
    ranks = values.get("cpu_ranks") or (values.get("gpus") or 0) * sharing or max(2, sharing)
    return {"cpu_ranks": ranks, "scheduler": FALLBACK.name, **{key: values[key] for key in kept if key in values}}
