"""Brings a save's variables back: into a rank's namespace, or into a dict on the CPU."""

import contextlib
import enum
import io
import pickle
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
import torch.distributed.fsdp
import xxhash
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from hpc_session.engine import faults
from hpc_session.engine.compat import rebuilding, trainers
from hpc_session.engine.saving import discovery, object_states, process_settings, rebinding
from hpc_session.engine.saving.folder import Folder
from hpc_session.engine.saving.makers import Makers, TensorSource, World
from hpc_session.engine.saving.selection import Layer, select
from hpc_session.engine.saving.tensor_files import TensorReader
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import messages
from hpc_session.protocol.outcomes import Remark
from hpc_session.protocol.save_format import MANIFEST, SETTINGS, TRAINING_KINDS, Contents, SavedVariable
from hpc_session.storage import saves
from hpc_session.util.wording import some

_LARGEST_MANIFEST = 1 << 26
_ABSENT = object()


class _NotRestored(Exception):
    pass


@dataclass
class Hooks:
    """How the rank hears of what has come back."""

    count_from: Callable[[Any, int], None] = lambda optimizer, steps: None
    resume: Callable[[Any | None, trainers.TrainerProgress], None] = lambda trainer, progress: None


def _open(folder: Folder) -> Layer:
    manifest = saves.decode(folder.read(MANIFEST, 0, _LARGEST_MANIFEST), folder.path)
    data = folder.read(manifest.contents, 0, manifest.files[manifest.contents])
    if xxhash.xxh3_128_hexdigest(data) != manifest.checksum:
        raise saves.damaged(folder.path, f"{manifest.contents} has changed since it was written")
    return Layer(manifest, msgspec.json.decode(data, type=Contents))


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytearray, resolve: Callable[[Any], Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._resolve = resolve

    def persistent_load(self, reference: Any) -> Any:
        return self._resolve(reference)


class Restorer:
    def __init__(self, folders: Sequence[Folder], namespace: dict[str, Any], world: World, hooks: Hooks) -> None:
        self._namespace, self._world, self._hooks = namespace, world, hooks
        self.layers = list(map(_open, folders))
        self._readers = [
            TensorReader(folder, layer.contents.files) for folder, layer in zip(folders, self.layers, strict=True)
        ]
        self.selection = select(self.layers, world.rank, world.size)
        self._chosen = {name: saved for name, (_, saved) in self.selection.chosen.items()}
        self._existing = {name: self._look_up(saved) for name, saved in self._chosen.items()}
        self.values: dict[str, Any] = {}
        self._problems: dict[str, str] = {}
        self._unpicklers: dict[str, _Unpickler] = {}
        self._memos: dict[str, dict[int, Any]] = {}
        self._parts: dict[str, dict[str, Any]] = {}
        self._notes: list[Remark] = []
        self._kept: list[Any] = []
        self._replaced: list[tuple[Any, Any]] = []

    def verify(self) -> None:
        """Before anything is overwritten. All else is checked as it is read."""
        for layer, saved in (
            self.selection.chosen.values() if any(each is not _ABSENT for each in self._existing.values()) else ()
        ):
            for key in saved.keys:
                self._readers[layer].verify(key)

    def restore(self) -> list[Remark]:
        """Returns what the user must know. One variable that fails costs no other, but a damaged file raises."""
        if not self._world.is_offline:
            for layer in self.layers:
                self._world.connect(layer.contents, layer.manifest.world_size, self._existing_meshes())
        for name in self._chosen:
            with contextlib.suppress(_NotRestored):
                self._variable(name)
        for name, value in list(self.values.items()):
            if self._chosen[name].holder and self._chosen[name].path:
                self._attach(self._chosen[name], value)
        rebinding.rebind(self._kept, self._replaced)
        if not self._world.is_offline:
            random_states = {name: each for name, each in self.values.items() if self._chosen[name].kind == "random"}
            process_settings.set_random_states(random_states, self._world.device, self._world.meshes.values())
        self.selection.is_complete &= not any(self._chosen[name].kind in TRAINING_KINDS for name in self._problems)
        return [*self.selection.remarks, *self._notes, *self._failures()]

    def _failures(self) -> list[Remark]:
        names: dict[str, list[str]] = defaultdict(list)
        for name, problem in self._problems.items():
            cell = self._chosen[name].cell
            names[problem].append(name + (f" (from {cell})" if cell else ""))
        texts = [f"Not restored: {some(those, 20)}: {problem}." for problem, those in names.items()]
        return [Remark("not_restored", messages.printable(text)) for text in texts]

    def _look_up(self, saved: SavedVariable) -> Any:
        if saved.holder and not saved.path:
            return _ABSENT
        try:
            return discovery.follow(self._namespace[saved.holder or saved.name], saved.path)
        except Exception:  # whatever the user's objects raise
            return _ABSENT

    def _existing_meshes(self) -> list[Any]:
        meshes = [each for each in self._namespace.values() if issubclass(type(each), DeviceMesh)]
        for model in (each for each in self._existing.values() if discovery.kind_of(each) == "model"):
            meshes += {id(p.device_mesh): p.device_mesh for p in model.parameters() if isinstance(p, DTensor)}.values()
        return list(map(rebuilding.root_of, meshes))

    def _attach(self, saved: SavedVariable, value: Any) -> None:
        """A model whose holder could not be made goes into the holder that exists, or else gets a name of its own."""
        if self._look_up(saved) is value:
            return
        with contextlib.suppress(Exception):
            holder, (step, key) = discovery.follow(self._namespace[saved.holder], saved.path[:-1]), saved.path[-1]
            holder.__setitem__(key, value) if step == "item" else setattr(holder, str(key), value)
            return
        name = "_".join([saved.holder, *("".join(filter(str.isalnum, str(key))) for _, key in saved.path)])
        self._namespace[name] = value
        self._notes.append(
            Remark("renamed", f"{saved.name} is now the variable {name}, since {saved.holder} is missing.")
        )

    def _variable(self, name: str) -> Any:
        if name not in self.values and name not in self._problems and name in self._chosen:
            try:
                self._assign(self._chosen[name], self._restored(self._chosen[name]))
            except _NotRestored as error:
                self._problems[name] = str(error)
            except Exception as error:
                if isinstance(error, HpcSessionError | torch.distributed.DistError):
                    raise
                faults.log(f"{name} could not be restored:\n{traceback.format_exc()}")
                self._problems[name] = str(error) if str(error).startswith("it ") else faults.summary(error)
        if name not in self.values:
            raise _NotRestored(f"it holds {name}, which is missing")
        return self.values[name]

    def _assign(self, saved: SavedVariable, value: Any) -> None:
        self.values[saved.name] = value
        if saved.name == SETTINGS:
            process_settings.apply_settings(value, only_imports=self._world.is_offline)
        elif not saved.holder and saved.kind != "random":
            self._namespace[saved.name] = value
            if saved.is_local and saved.kind in TRAINING_KINDS:
                text = f"{saved.name} was a variable of a function or a script. Now it is one of the cells' variables."
                self._notes.append(Remark("renamed", text))

    def _restored(self, saved: SavedVariable) -> Any:
        existing, source = self._existing.pop(saved.name), self._source(saved)
        if saved.kind == "definition" and discovery.kind_of(existing, saved.name) == "definition":
            return self._kept_definition(existing, saved, source)
        if not saved.state:
            self._replaced.append((existing, value := self._made(saved, source)[0]))
            return value
        state = self._unpickle(saved.state, source)[0]
        if self._world.is_offline and not self._works_offline(saved):
            tensors = {name: source.new(name, on_gpu=False) for name in source.tensors if not name.startswith("#")}
            return tensors if saved.kind == "model" else state | {"tensors": tensors}
        mismatch = (
            ""
            if existing is _ABSENT
            else object_states.mismatch(existing, saved.kind, saved.type, state, bool(saved.pickle))
        )
        is_made = existing is _ABSENT or bool(mismatch)
        if saved.kind == "trainer":
            return self._trainer(saved, None if is_made else existing, state, source)
        if is_made and not saved.pickle:
            exists = f", and the one that exists can't be filled, since {mismatch}" if mismatch else ""
            raise _NotRestored(
                f"{saved.problem}{exists}. Its state is saved: run the cell that makes it, and restore again"
            )
        if mismatch and saved.kind == "model":
            self._notes.append(Remark("replaced", f"{saved.name} was replaced by the saved one, since {mismatch}."))
        value, shardings = self._made(saved, source) if is_made else (existing, [])
        self._kept += [value] * (not is_made)
        if saved.kind == "model":
            self._fill_model(value, state, source, shardings, is_made)
        elif saved.kind == "optimizer":
            object_states.fill_optimizer(value, state, source)
            self._hooks.count_from(discovery.innermost(value), saved.steps)
        elif state["state_dict"]:  # a scaler that is switched off has none
            value.load_state_dict(state["state_dict"])
        return value

    def _kept_definition(self, existing: Any, saved: SavedVariable, source: TensorSource) -> Any:
        """The user may have corrected its code since. What a class holds besides comes back, as a variable does."""
        self._kept.append(existing)
        if isinstance(existing, type) and not issubclass(existing, enum.Enum):
            for name, value in vars(self._made(saved, source)[0]).items():
                if name[0] != "_" and not hasattr(value, "__get__") and not callable(value):
                    setattr(existing, name, value)
        return existing

    def _works_offline(self, saved: SavedVariable) -> bool:
        return bool(saved.pickle) and saved.kind != "trainer" and "Engine" not in saved.type

    def _fill_model(
        self, model: Any, state: object_states.State, source: TensorSource, shardings: list[Any], is_made: bool
    ) -> None:
        if self._world.is_offline:
            rebuilding.drop_tensor_parallel(model)
        for modules, options in () if self._world.is_offline else shardings:
            torch.distributed.fsdp.fully_shard(modules if len(modules) > 1 else modules[0], **options)
        empty = {name for name, each in discovery.parameters(model).items() if each.is_meta and name in source.tensors}
        if empty:
            rebuilding.materialize(model, self._world.device if state["on_gpu"] else torch.device("cpu"))
        object_states.fill_model(model, state, source, empty if is_made else None, self._world.has_graphs)
        for part in model.modules() if is_made and not shardings else ():
            if isinstance(part, torch.nn.RNNBase):  # cuDNN wants its weights in one block
                part.flatten_parameters()

    def _trainer(self, saved: SavedVariable, trainer: Any, state: object_states.State, source: TensorSource) -> Any:
        """Its training can go on even if the trainer itself can't be made."""
        progress = object_states.progress_from(state, source) if state else None
        if progress:
            self._hooks.resume(None, progress)
        try:
            if trainer is None and not saved.pickle:
                raise _NotRestored(saved.problem)
            trainer = self._made(saved, source)[0] if trainer is None else trainer
        except HpcSessionError:
            raise
        except Exception as error:
            faults.log(traceback.format_exc())
            cause = str(error) if isinstance(error, _NotRestored) else faults.summary(error)
            remedy = f". Make it again as it was, and it goes on after step {progress.step}" if progress else ""
            raise _NotRestored(cause + remedy) from None
        if progress:
            self._hooks.resume(trainer, progress)
        return trainer

    def _source(self, saved: SavedVariable) -> TensorSource:
        layer = self.selection.chosen[saved.name][0]
        others = (
            [each for each in self.layers[layer].contents.variables if each.name == saved.name] if saved.shards else []
        )
        return TensorSource(self._readers[layer], saved, others, self._world)

    def _made(self, saved: SavedVariable, source: TensorSource) -> tuple[Any, list[Any]]:
        made, self._unpicklers[saved.name] = self._unpickle(saved.pickle, source)
        return made[0], made[1]

    def _unpickle(self, key: str, source: TensorSource) -> tuple[Any, _Unpickler]:
        makers = Makers(self._world, source)

        def resolve(reference: Any) -> Any:
            match reference:
                case str(name):
                    return getattr(makers, name)
                case ("namespace",):
                    return self._namespace
                case ("buffer", stored):
                    return source.reader.read(stored)
                case ("variable", name):
                    return self._variable(name)
                case ("part", name, path):
                    return self._part(name, path)
                case ("object", name, pickled, index):
                    return self._object(name, pickled, index)
            raise pickle.UnpicklingError(f"unknown reference {reference!r:.100}")

        unpickler = _Unpickler(source.reader.read(key), resolve)
        return unpickler.load(), unpickler

    def _part(self, name: str, path: str) -> Any:
        if name not in self._parts:
            self._parts[name] = discovery.parts(self._variable(name))
        for each in (path, path.partition(discovery.WRAPPER)[0]):
            if each in self._parts[name]:
                return self._parts[name][each]
        raise _NotRestored(f"it holds a part of {name}, which that no longer has")

    def _object(self, name: str, pickled: str, index: int) -> Any:
        self._variable(name)
        if (saved := self._chosen[name]).kind == "definition" and name not in self._unpicklers:
            self._made(saved, self._source(saved))
        if saved.pickle != pickled or name not in self._unpicklers:
            raise _NotRestored(f"it shares an object with {name}, which is another one now")
        if name not in self._memos:
            self._memos[name] = self._unpicklers[name].memo.copy()
        return self._memos[name][index]
