"""Packs a dense checkpoint while transformers loads it, one tensor at a time.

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
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from packwise import _packing
from packwise._integrations.hf import patch
from packwise._packing.selection import owner, plan_packing

_METHOD = "packwise"


@register_quantization_config(_METHOD)
class PackConfig(QuantizationConfigMixin):
    """A `quantization_config` that does what `packwise.pack` does while the checkpoint loads.

    The dense model is never whole in memory. The report is the model's `packing_report`.
    """

    def __init__(
        self, kind: str = "Q4_K", *, exact: bool = False, skip: str | Iterable[str] = (), quant_method: str = _METHOD
    ) -> None:
        self.quant_method = quant_method
        self.kind, self.exact, self.skip = _packing.checked_kind(kind), exact, _packing.patterns(skip)


class _QuantizeOp(ConversionOps):
    def __init__(self, quantizer: "PackQuantizer") -> None:
        self.quantizer = quantizer

    def convert(self, tensors: dict[str, Any], model: Any, **_: Any) -> dict[str, torch.Tensor]:
        values = {name: value[0] if isinstance(value, list) else value for name, value in tensors.items()}
        return {name: self.quantizer.quantize_tensor(model, name, value) for name, value in values.items()}


@register_quantizer(_METHOD)
class PackQuantizer(HfQuantizer):
    is_trainable = is_compileable = True

    def validate_environment(self, **_: Any) -> None:
        if self.pre_quantized:
            raise ValueError(
                "this checkpoint's config.json has a quantization_config of packwise's, which saves no checkpoints. "
                "Delete that entry, and pass quantization_config=packwise.PackConfig(...)"
            )

    def update_device_map(self, device_map: Any) -> Any:
        # Planning by the dense sizes would send to the disk what fits in memory once it is packed.
        return {"": "cpu"} if isinstance(device_map, str) and not torch.accelerator.is_available() else device_map

    def update_attn_implementation(self, config: Any) -> Any:
        self.attn_requested = config._attn_implementation is not None
        return config

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        settings = self.quantization_config
        self.plan = plan_packing(model, settings.kind, settings.skip, model.all_tied_weights_keys)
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

    def finish(self, model: Any, absent: set[str]) -> None:
        """Replace the modules. Weights that the checkpoint lacks stay dense, to be trained."""
        plan, unloaded = self.plan, self.unloaded
        del self.plan, self.unloaded
        loaded = {name: model.get_parameter(name) for name in unloaded}
        arrived = {owner(model, name) for name, weight in loaded.items() if weight.dtype == torch.uint8}
        before = sum(parameter.nbytes for parameter in model.parameters() if parameter.dtype != torch.uint8)
        blocks, made = {}, {}
        for name, weight in loaded.items():
            if name in absent and owner(model, name) not in arrived:
                plan.skipped[name] = "the checkpoint does not have it"
                continue
            if id(weight) not in made and weight.dtype == torch.uint8:
                made[id(weight)], before = weight, before + unloaded[name].nbytes
            elif id(weight) not in made:
                # It was split off a tensor that does not begin with a packed part.
                made[id(weight)] = _packing.quantize_parameter(model, name, weight, plan.kinds[name])
            blocks[name] = made[id(weight)]
            # A packed module learns its types from the dense one's weight.
            setattr(owner(model, name), name.rpartition(".")[2], unloaded[name])
        model.packing_report = _packing.replace_modules(model, plan, blocks, self.quantization_config.exact)
        model.packing_report.bytes_before = before

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        _packing.fuse_if_known(model, choose_attention=not self.attn_requested)
        return model

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[None, dict[str, Any]]:
        """`save_pretrained` asks before it writes anything. With an adapter loaded, it saves only that."""
        if not model._hf_peft_config_loaded:
            raise ValueError(
                "a checkpoint cannot hold packed weights. Call packwise.save_gguf(model, tokenizer, path) for a language"
                " model, or keep the dense checkpoint and load it with quantization_config=packwise.PackConfig(...)"
            )
        return None, {}

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        raise NotImplementedError("load the checkpoint again without a quantization_config")


def mark_as_packed(model: Any, kind: str, exact: bool) -> None:
    """Keep `save_pretrained` from writing blocks where the next loader would expect values."""
    if getattr(model, "hf_quantizer", None) is None:
        model.hf_quantizer = PackQuantizer(PackConfig(kind, exact=exact), pre_quantized=False)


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


def _finalize(stock: Any, model: Any, load_config: Any, loading_info: Any) -> Any:
    loading_info = stock(model, load_config, loading_info)
    if _is_packing(load_config):
        load_config.hf_quantizer.finish(model, loading_info.missing_and_mismatched())
    return loading_info


patch(PreTrainedModel, "_load_pretrained_model", _load)
patch(PreTrainedModel, "_finalize_model_loading", _finalize)
