"""Loads a packed checkpoint, or packs a dense one while transformers loads it, one tensor at a time.

Each weight is replaced by its blocks as it arrives, in the dense module. transformers then ties weights and fills in
the missing ones as it always does, and only after that do the packed modules take over.
"""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from safetensors import safe_open
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.quantizers.auto import register_quantizer

from packwise import _packing
from packwise._integrations import patch
from packwise._integrations.quantizer import PackwiseQuantizer
from packwise._messages import format_names
from packwise._modules.matrix import PackedMatrix
from packwise._packing import checkpoint
from packwise._packing.config import METHOD, PackConfig
from packwise._packing.selection import PackingPlan, as_rows, owner, plan_packing

__all__ = ["PackConfig", "PackQuantizer"]


class _QuantizeOp(ConversionOps):
    def __init__(self, quantizer: "PackQuantizer") -> None:
        self.quantizer = quantizer

    def convert(self, tensors: dict[str, Any], model: Any, **_: Any) -> dict[str, torch.Tensor]:
        values = {name: value[0] if isinstance(value, list) else value for name, value in tensors.items()}
        return {name: self.quantizer.quantize_tensor(model, name, value) for name, value in values.items()}


@register_quantizer(METHOD)
class PackQuantizer(PackwiseQuantizer):
    def validate_environment(self, **_: Any) -> None:
        if self.pre_quantized != (self.quantization_config.tensors is not None):
            raise ValueError(
                "a quantization_config of packwise's lists `tensors` only in the config.json of a packed checkpoint, and "
                "there it must. For a dense checkpoint, delete that entry and pass quantization_config=PackConfig(...)"
            )

    def update_weight_conversions(self, weight_conversions: Any, model: Any) -> Any:
        """A packed checkpoint has the model's own names and layout."""
        return [] if self.pre_quantized else super().update_weight_conversions(weight_conversions, model)

    def update_device_map(self, device_map: Any) -> Any:
        # Planning by the dense sizes would send to the disk what fits in memory once it is packed.
        return {"": "cpu"} if isinstance(device_map, str) and not torch.accelerator.is_available() else device_map

    def update_attn_implementation(self, config: Any) -> Any:
        self.attn_requested = config._attn_implementation is not None
        return config

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        settings = self.quantization_config
        if self.pre_quantized:
            # It was packed before this process could choose, so what `enable` asks for applies.
            settings.exact = settings.exact or self.exact
            settings.weights = "float" if self.weights == "float" else settings.weights
            self.stored_names = _match_names(model, settings.tensors)
            self.plan = PackingPlan({name: settings.tensors[stored] for name, stored in self.stored_names.items()})
        else:
            self.plan = plan_packing(model, settings.kind, settings.skip, settings.weights, model.all_tied_weights_keys)
        self.unloaded = {name: model.get_parameter(name) for name in self.plan.kinds}
        self.mismatched: set[str] = set()

    def param_needs_quantization(self, model: Any, name: str, **_: Any) -> bool:
        return name in getattr(self, "unloaded", ()) and name not in self.mismatched

    def get_quantize_ops(self) -> ConversionOps:
        return _QuantizeOp(self)

    def quantize_tensor(self, model: Any, name: str, values: torch.Tensor) -> torch.Tensor:
        if name in self.unloaded and values.shape != self.unloaded[name].shape:
            # transformers checks the shapes only of what it is told not to quantize.
            self.mismatched.add(name)
        if not self.param_needs_quantization(model, name):
            return values
        return _packing.quantize_parameter(model, name, values, self.plan.kinds[name])

    def after_loading(self, model: Any, missing: set[str]) -> None:
        """Replace the modules. Weights that the checkpoint lacks stay dense, to be trained."""
        if not hasattr(self, "unloaded"):
            return
        plan, unloaded, settings = self.plan, self.unloaded, self.quantization_config
        del self.plan, self.unloaded
        loaded = {name: model.get_parameter(name) for name in unloaded}
        arrived = {owner(model, name) for name, weight in loaded.items() if weight.dtype == torch.uint8}
        if self.pre_quantized and (absent := sorted(missing & loaded.keys())):
            raise ValueError(f"config.json lists {format_names(absent)} as packed, but the checkpoint lacks that")
        before = sum(parameter.nbytes for parameter in model.parameters() if parameter.dtype != torch.uint8)
        matrices: dict[str, PackedMatrix] = {}
        made: dict[int, PackedMatrix] = {}
        for name, weight in loaded.items():
            if name in missing and owner(model, name) not in arrived:
                plan.skipped[name] = "the checkpoint does not have it"
                continue
            if id(weight) not in made:
                made[id(weight)] = self._matrix(model, name, weight, plan.kinds[name], unloaded[name])
                before += unloaded[name].nbytes if weight.dtype == torch.uint8 else 0
            matrices[name] = made[id(weight)]
            # A packed module learns its types from the dense one's weight.
            setattr(owner(model, name), name.rpartition(".")[2], unloaded[name])
        _packing.replace_modules(model, matrices, settings.exact, settings.weights)
        model.packing_report = _packing.report_on(model, plan, matrices, before)
        # transformers refuses `half()` and `float()` for a model that says it is quantized.
        model.is_quantized = settings.weights != "float"

    def _matrix(self, model: Any, name: str, weight: torch.Tensor, kind: str, dense: torch.Tensor) -> PackedMatrix:
        if self.pre_quantized:
            settings, stored_name = self.quantization_config, self.stored_names[name]
            order = settings.input_orders.get(stored_name)
            matrix = checkpoint.stored_matrix(name, weight, kind, order, as_rows(owner(model, name), dense))
            return checkpoint.with_stored_encoding(matrix, stored_name, settings.encodings)
        if weight.dtype != torch.uint8:
            # It was split off a tensor that does not begin with a packed part.
            weight = _packing.quantize_parameter(model, name, weight, kind)
        return PackedMatrix((weight,), (kind,))

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        _packing.fuse_if_known(model, choose_attention=not self.attn_requested)
        return model


def _match_names(model: Any, stored: Iterable[str]) -> dict[str, str]:
    """The stored name of each packed parameter. The model may have another head than the checkpoint, or none."""
    own, body = dict(model.named_parameters(remove_duplicate=False)), f"{model.base_model_prefix}."
    found = {}
    for name in stored:
        if match := next((each for each in (name, name.removeprefix(body), body + name) if each in own), None):
            found[match] = name
    # A head that this model ties to a packed embedding is packed too.
    return {target: found[source] for target, source in model.all_tied_weights_keys.items() if source in found} | found


def _is_packing(load_config: Any) -> bool:
    """An adapter loads by the same functions, later."""
    return isinstance(load_config.hf_quantizer, PackQuantizer) and hasattr(load_config.hf_quantizer, "unloaded")


def _load(stock: Any, model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **options: Any) -> Any:
    """transformers maps the checkpoint, and then every page that was read counts as the process's memory."""
    if not _is_packing(load_config):
        return stock(model, state_dict, checkpoint_files, load_config, **options)
    if "disk" in (load_config.device_map or {}).values():
        raise ValueError("weights cannot be packed onto the disk; give a device_map or max_memory that avoids it")
    with contextlib.ExitStack() as stack:
        if state_dict is None and str(checkpoint_files[0]).endswith(".safetensors"):
            files = [stack.enter_context(safe_open(path, "pt", backend="pread")) for path in checkpoint_files]
            state_dict = {name: file.get_slice(name) for file in files for name in file.keys()}  # noqa: SIM118
        return stock(model, state_dict, checkpoint_files, load_config, **options)


patch(PreTrainedModel, "_load_pretrained_model", _load)
