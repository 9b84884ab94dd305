"""The verbs `save` and `load`. A saved model is a folder of data: a JSON plan and safetensors weights."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from thinner.core.batches import as_example
from thinner.core.distributed import on_main
from thinner.core.errors import OutputExistsError, ThinnerError, brief
from thinner.core.files import check_writable, sha256_of
from thinner.core.state import clone, drop_caches, modes_of, set_modes, unwrap
from thinner.core.weights import check_has_values, named_tensors
from thinner.graph.edits.limits import within_limits
from thinner.graph.edits.plan import apply_edits, check_shapes, edits_left, unplanned_change
from thinner.graph.runs import describe_inputs, inputs_of, set_inputs
from thinner.graph.saving import attributes
from thinner.graph.saving.folder import SCRATCH, commit, drafting, files_in, lies_inside, restore
from thinner.graph.saving.manifest import (
    MANIFEST,
    PAGE,
    RECIPE,
    REPORT,
    WEIGHTS,
    Manifest,
    damaged,
    file_inside,
    manifest_of,
    own_files,
    read_manifest,
)
from thinner.graph.saving.packing import Packing, pack
from thinner.graph.saving.paths import without_home
from thinner.graph.saving.probe import check_probe, make_probe, traces_of_data
from thinner.nn.routers.base import NAME as ROUTER

_NOT_CONTENT = (SCRATCH, "lost+found")
"""A folder that holds only these is empty. A new volume has the second."""


@runtime_checkable
class Reported(Protocol):
    """What a verb returns, as far as `save` needs it: a model, and the files of its report."""

    @property
    def model(self) -> nn.Module: ...

    def files(self) -> dict[str, bytes]: ...


def save(
    model: nn.Module | Reported,
    folder: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    example: Any = None,
    source: dict[str, Any] | None = None,
    files: dict[str, str] | None = None,
    beside: Sequence[Any] = (),
) -> None:
    """Write a model, or a result with its report, to a folder that appears whole or not at all.

    Args:
        model: A module, or what a verb returned.
        folder: A new or empty folder or, with `overwrite`, that of an earlier result.
        overwrite: Whether to replace an earlier result's files. No other file is ever touched.
        example: An input, of which only the shapes and dtypes are used, for the probe that `load` checks. A
            model that a verb made needs none.
        source: Where the original came from, as plain data for the manifest.
        files: The text of further files, by name.
        beside: Objects, such as a tokenizer, that each add the files of their own `save_pretrained`.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(nn.Linear(4, 2), folder)
    ...     sorted(os.listdir(folder))
    ['plan.json', 'weights.safetensors']
    """
    contents = {name: text.encode() for name, text in (files or {}).items()}
    write_served = None
    if not isinstance(model, nn.Module) and isinstance(model, Reported):
        write_served = getattr(model, "write_served", None)
        example = getattr(model, "example", None) if example is None else example
        contents, model = contents | model.files(), model.model
    module = unwrap(model)
    inputs = inputs_of(module) if example is None else describe_inputs(as_example(module, example))

    def write() -> None:
        try:
            check_destination(folder, overwrite, contents)
            _check_loadable(module)
            path = Path(folder).resolve()
            with drafting(path) as draft:
                _write_files(draft, contents, beside)
                if write_served:
                    write_served(draft)
                _write_model(draft, module, inputs, source)
                names = files_in(draft)
                check_destination(folder, overwrite, names)
                commit(draft, path, _stale_files(path, names))
        except ThinnerError:  # some are OSErrors too
            raise
        except (OSError, SafetensorError) as error:
            raise ThinnerError(
                f"Cannot write {folder} ({brief(error)}). Free some space or choose another folder."
            ) from error

    on_main(write)


def check_destination(
    folder: str | os.PathLike[str], overwrite: bool = False, names: Collection[str] = (REPORT, PAGE, RECIPE)
) -> None:
    """Refuse a place where saving these files would fail, or would destroy anything but an earlier result."""
    path = Path(folder)
    check_writable(path / MANIFEST if path.is_dir() else path)
    restore(path)
    if not path.exists() or (path.is_dir() and all(item.name in _NOT_CONTENT for item in path.iterdir())):
        return
    if not overwrite:
        raise OutputExistsError(f"{path} already exists. Choose another folder, or ask to overwrite it.")
    if (ours := own_files(path)) is None:
        why = f": its {MANIFEST} is damaged, or not thinner's" if os.path.lexists(path / MANIFEST) else ""
        raise OutputExistsError(
            f"{path} is not a saved result{why}, so it will not be overwritten. Choose another folder."
        )
    for name in (WEIGHTS, *names):
        is_foreign = os.path.lexists(path / name) and (name not in ours or (path / name).is_dir())
        if is_foreign or not lies_inside(path, name):
            raise OutputExistsError(
                f"{path / name} is no part of the result that was saved there, so it will not be "
                "overwritten. Move it away, or choose another folder."
            )


def _stale_files(folder: Path, names: Collection[str]) -> list[str]:
    """Return the earlier result's files that the new one lacks, except any that the user has changed."""
    return [
        name
        for name, digest in (own_files(folder) or {}).items()
        if name not in names and (folder / name).is_file() and digest in (None, sha256_of(folder / name))
    ]


def _check_loadable(model: nn.Module) -> None:
    for name, tensor in named_tensors(model).items():
        check_has_values(name, tensor)
        if tensor.layout != torch.strided:
            raise ThinnerError(f"{name!r} is a sparse tensor, which cannot be saved. Make it dense.")
    if change := unplanned_change(model):
        raise ThinnerError(
            f"The model would not load, since it was changed after thinner had edited it: {change}. "
            "Undo that, or make the change to the original first. Or keep the model by thinner.export."
        )


def _write_files(draft: Path, contents: dict[str, bytes], beside: Sequence[Any]) -> None:
    for thing in beside:
        thing.save_pretrained(draft)
    for file in draft.glob("*config.json"):
        file.write_bytes(without_home(file.read_bytes()))
    for name, content in contents.items():
        (draft / name).write_bytes(without_home(content) if name in (REPORT, PAGE) else content)


def _write_model(draft: Path, model: nn.Module, inputs: Any, source: dict[str, Any] | None) -> None:
    """Write the weights, and last the manifest, which lists every file of the draft."""
    tensors, packed = _packed(model)
    more, fields = _other_state(model, inputs)
    save_file(_unshared(tensors | more), draft / WEIGHTS)
    digests = {name: sha256_of(draft / name) for name in files_in(draft)}
    manifest = manifest_of(model, source=source, digests=digests, packed=packed, **fields)
    (draft / MANIFEST).write_bytes(manifest)
    (draft / WEIGHTS).chmod((draft / MANIFEST).stat().st_mode)


def _other_state(model: nn.Module, inputs: Any) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the manifest's fields for all that is neither a parameter nor a buffer."""
    with suppress(ThinnerError):  # a copy keeps its subnet, should another thread switch the model
        model = clone(model, share_weights=True)
    probe = make_probe(model, inputs)
    subnets, statistics = attributes.active_subnets(model)
    states, tensors = attributes.extra_states(model, has_probe=probe is not None)
    left_out = traces_of_data(probe, model, inputs) if probe else ()
    for name, held in attributes.plain_tensors(model).items():
        if name not in left_out:
            tensors |= {key: tensor for key, tensor in held.items() if not tensor.is_meta}
    return tensors | statistics, {"extra_states": states, "subnets": subnets, "probe": probe}


def saved_bytes(model: nn.Module) -> int:
    """Return the size in bytes of the parameters and buffers as they are saved."""
    return sum(tensor.nbytes for tensor in _packed(model)[0].values())


def _packed(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, Packing]]:
    """Return the tensors to store, and the codings of those that have one."""
    state, stored, packed = model.state_dict().keys(), dict[str, Tensor](), {}
    for name, tensor in _unshared(named_tensors(model)).items():
        packing, parts = pack(name, tensor) if name in state else (None, {name: tensor})
        stored |= parts
        if packing:
            packed[name] = packing
    return stored, packed


def _unshared(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return contiguous tensors of which no two share memory, as safetensors demands."""
    seen: set[int] = set()
    unshared = {}
    for name, tensor in tensors.items():
        address = tensor.untyped_storage().data_ptr()
        unshared[name] = tensor.detach().to("cpu", copy=address in seen).contiguous()
        seen.add(address)
    return unshared


@torch.inference_mode(False)
def load(folder: str | os.PathLike[str], model: nn.Module, *, verify: bool = True) -> nn.Module:
    """Rebuild a saved model on a copy of `model`, and return it in the saved dtype and mode.

    Args:
        folder: A folder that `save` wrote.
        model: An instance of the original architecture, or an earlier result from which the saved one was
            made. Its weights do not matter, and its device is that of the result.
        verify: Whether to refuse a model whose code does not compute what the saved model did.

    >>> import tempfile
    >>> trained = nn.Linear(4, 2)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(trained, folder)
    ...     load(folder, nn.Linear(4, 2)).weight.equal(trained.weight)
    True
    """
    manifest = read_manifest(folder)
    try:
        stored = load_file(file_inside(folder, WEIGHTS, manifest.digests.get(WEIGHTS)))
    except (OSError, SafetensorError) as error:
        raise damaged(Path(folder, WEIGHTS), brief(error)) from error
    tensors = {name: tensor for name, tensor in stored.items() if not name.startswith(".")}
    with _blaming_architecture(folder):
        edits = edits_left(manifest.plan, unwrap(model))
        model = clone(model)
        routed = sum(tensor.numel() for name, tensor in tensors.items() if name.startswith(ROUTER))
        apply_edits(model, within_limits(model, edits, manifest.plan, routed))
        # So a small file cannot unpack to more than the model holds.
        live = {name: list(t.shape) for name, t in named_tensors(model, aliases=True).items()}
        check_shapes(
            {name: packing.shape for name, packing in manifest.packed.items()},
            {name: shape for name, shape in live.items() if name in manifest.packed},
        )
    _unpack(tensors, manifest.packed, Path(folder, WEIGHTS))
    with _blaming_architecture(folder):
        _restore_tensors(model, tensors, manifest.ties)
        attributes.restore_extra_states(model, manifest.extra_states, stored)
        attributes.restore_subnets(model, manifest.subnets, stored)
        attributes.restore_plain_tensors(model, stored, anywhere=not manifest.probe)
    training = set(manifest.training)
    set_modes(model, {name: name in training for name in modes_of(model)})
    drop_caches(model)
    if manifest.probe:
        set_inputs(model, manifest.probe.inputs)
    if verify:
        _verify(folder, manifest, model)
    return model


def _verify(folder: str | os.PathLike[str], manifest: Manifest, model: nn.Module) -> None:
    try:
        attributes.check_layers(manifest.layers, model)
        if manifest.probe:
            check_probe(manifest.probe, model)
    except ThinnerError as error:
        raise ThinnerError(
            f"{folder} was saved from another architecture, or one with other settings: {error}. Pass an "
            "instance that is built as the original was or, if the difference is meant, verify=False."
        ) from error


@contextmanager
def _blaming_architecture(folder: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except (ValueError, ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError) as error:
        raise ThinnerError(
            f"{folder} was saved from another architecture: {error}. Pass an instance of the original."
        ) from error


def _unpack(tensors: dict[str, Tensor], packed: dict[str, Packing], file: Path) -> None:
    """Replace the parts of each packed tensor by the whole."""
    for name, packing in packed.items():
        try:
            whole = packing.unpack(name, tensors)
        except (ValueError, RuntimeError) as error:
            raise damaged(file, f"{name!r} cannot be unpacked: {error}") from error
        for part in packing.names(name):
            del tensors[part]
        tensors[name] = whole


def _restore_tensors(model: nn.Module, tensors: dict[str, Tensor], ties: dict[str, str]) -> None:
    """Put the saved tensors in, tied exactly as they were."""
    live = named_tensors(model, aliases=True)
    saved = {
        name: list(tensors[ties.get(name, name)].shape)
        for name in [*tensors, *ties]
        if ties.get(name, name) in tensors
    }
    kept = model.state_dict().keys() & live.keys()  # a buffer that is no state may be a cache of any size
    expected = {name: shape for name, shape in saved.items() if name in kept or name not in live}
    check_shapes(expected, {name: list(live[name].shape) for name in kept})
    made: dict[str, Tensor] = {}
    taken: set[int] = set()
    for name in [name for name in live if name in saved]:
        source, tensor = ties.get(name, name), live[name]
        if source not in made:
            data = tensors[source].to("cpu" if tensor.is_meta else tensor.device, copy=True)
            if tensor.is_meta or id(tensor) in taken:
                is_parameter = isinstance(tensor, nn.Parameter)
                tensor = nn.Parameter(data, tensor.requires_grad) if is_parameter else data
            tensor.data = data  # in place where possible, since the model may hold it elsewhere too
            made[source] = tensor
            taken.add(id(tensor))
        module, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module), attribute, made[source])
