"""Adapters that make frameworks use the session's ranks. Each is applied when the user imports its framework."""

import functools
import importlib.util
import inspect
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch.distributed as dist

from hpc_session.engine import faults, launchers, patches, switches
from hpc_session.values import spawning

Adapter = Callable[[Any], None]
_UNADAPTED = "It may not use all ranks: check its world size, and name its devices, nodes and strategy yourself."


class _AfterImport:
    """A finder that lets the usual ones do the work, then adapts the module."""

    def __init__(self, adapters: dict[str, Adapter]) -> None:
        self.adapters = adapters

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if (adapter := self.adapters.pop(name, None)) is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.adapters[name] = adapter

        def execute(original: Any, module: ModuleType) -> None:
            original(module)
            _adapt(name, adapter, module)

        if spec and spec.loader:
            patches.wrap(spec.loader, "exec_module", execute)
        return spec


def _adapt(name: str, adapter: Adapter, module: ModuleType) -> None:
    with faults.guard(f"adapter for {name.partition('.')[0]}", _UNADAPTED):
        adapter(module)


def after_import(adapters: dict[str, Adapter]) -> None:
    """Applies each to its module, once that has been imported."""
    for name in adapters.keys() & sys.modules.keys():
        _adapt(name, adapters[name], sys.modules[name])
    sys.meta_path.insert(0, _AfterImport(adapters))


def adapt_frameworks(on_all_ranks: Callable[[], bool] = lambda: True) -> None:
    """For a script under torchrun: Lightning and Accelerate then use all ranks, as they do in a session.

    Call it after `init_process_group`, and before importing them.
    """
    faults.connect(lambda message: print(getattr(message, "text", message), file=sys.stderr))
    install(on_all_ranks, {})


def install(on_all_ranks: Callable[[], bool], more: dict[str, Adapter]) -> None:
    on_cpu = dist.get_backend() == "gloo"
    connector = functools.partial(_lightning_connector, on_cpu, on_all_ranks)
    adapters: dict[str, Adapter] = {
        "accelerate.launchers": functools.partial(launchers.adapt_accelerate, on_all_ranks),
        **more,
    }
    switches.install("launchers", lambda: launchers.adapt_torch(on_all_ranks))
    spawning.install()
    if on_cpu:  # otherwise each rank silently trains a copy of its own
        os.environ["ACCELERATE_USE_CPU"] = "true"
        adapters["accelerate.state"] = _accelerate_on_cpu
    for package in ("lightning.fabric", "lightning_fabric"):
        adapters[f"{package}.connector"] = connector
        adapters[f"{package}.strategies.ddp"] = _lightning_sampler
        adapters[f"{package}.plugins.environments.torchelastic"] = _lightning_environment
    for package in ("lightning.pytorch", "pytorch_lightning"):
        adapters[f"{package}.trainer.connectors.accelerator_connector"] = connector
        adapters[f"{package}.trainer.connectors.signal_connector"] = _lightning_signals
        adapters[f"{package}.strategies.ddp"] = _lightning_sampler
    after_import(adapters)
    if sys.version_info >= (3, 14) and sys.platform == "linux":
        multiprocessing.set_start_method("fork", force=True)  # only forked workers know classes from cells


def _accelerate_on_cpu(module: Any) -> None:
    # Unlike Accelerator, it doesn't read that variable.
    def construct(original: Any, state: Any, cpu: bool = False, **kwargs: Any) -> None:
        original(state, True, **kwargs)

    patches.wrap(module.PartialState, "__init__", construct)


def _lightning_connector(on_cpu: bool, on_all_ranks: Callable[[], bool], module: Any) -> None:
    # The ranks exist already, so its reason to refuse "ddp" does not apply.
    patches.replace(module, "_IS_INTERACTIVE", False)

    def construct(original: Any, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.apply_defaults()
        with faults.guard("adapter for Lightning's arguments", _UNADAPTED, KeyError):
            _fit_to_session(call.arguments, on_cpu, on_all_ranks())
        original(*call.args, **call.kwargs)

    patches.wrap(getattr(module, "_AcceleratorConnector", None) or module._Connector, "__init__", construct)


def _fit_to_session(arguments: dict[str, Any], on_cpu: bool, on_all_ranks: bool) -> None:
    here, nodes, size = (int(os.environ[name]) for name in ("LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "WORLD_SIZE"))
    if on_cpu and arguments["accelerator"] in ("auto", "gpu", "cuda"):
        arguments["accelerator"] = "cpu"
    devices = arguments["devices"]
    if not on_all_ranks and devices in ("auto", 1, "1"):  # `%%ddp --ranks 0`, as for an evaluation
        arguments["devices"] = 1 if arguments["accelerator"] == "cpu" else [int(os.environ["LOCAL_RANK"])]
        return
    agreeing = ("auto", -1, "-1", here, str(here), list(range(here)), ",".join(map(str, range(here))))
    even_share = size % nodes == 0 and devices == size // nodes
    if (devices not in agreeing and not even_share) or arguments["num_nodes"] not in (1, nodes):
        raise ValueError(
            f"devices={devices!r} and num_nodes={arguments['num_nodes']} contradict this session, which has "
            f"{here} ranks on this node and {nodes} node(s). Leave both out, or use devices={here}, "
            f"num_nodes={nodes}. For one device only, run the cell with `%%ddp --ranks 0`."
        )
    arguments.update(devices=here, num_nodes=nodes)
    strategy = arguments["strategy"]
    if isinstance(strategy, str):
        for launcher in ("_notebook", "_spawn", "_fork"):
            strategy = strategy.replace(launcher, "")
        arguments["strategy"] = "ddp" if strategy == "auto" and size > 1 else strategy


def _lightning_signals(module: Any) -> None:
    # Its SIGTERM handler broadcasts from wherever the signal finds each rank, which pairs up the wrong collectives.
    def register(original: Any, connector: Any) -> None:
        earlier = signal.getsignal(signal.SIGTERM)
        original(connector)
        if signal.getsignal(signal.SIGTERM) is not earlier:
            signal.signal(signal.SIGTERM, earlier)

    patches.wrap(module._SignalConnector, "register_signal_handlers", register)


def _lightning_environment(module: Any) -> None:
    # It requires as many devices on every node; the connector's adapter has checked the real layout.
    patches.replace(module.TorchElasticEnvironment, "validate_settings", lambda *_, **__: None)


def _lightning_sampler(module: Any) -> None:
    # It multiplies nodes by devices, which is wrong where nodes differ.
    arguments = property(lambda strategy: {"num_replicas": strategy.world_size, "rank": strategy.global_rank})
    patches.replace(module.DDPStrategy, "distributed_sampler_kwargs", arguments)
