"""Routes transformers' GGUF loading, of configs, tokenizers and models, through packwise."""

import functools
import itertools
import math
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedConfig, modeling_utils
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizer_gguf import GgufHfQuantizer
from transformers.utils import cached_file

from packwise import _fusion, _native
from packwise._gguf import GgufFile
from packwise._integrations.hf import ATTENTION, disable_hub_kernels, patch
from packwise._loading import tokenization, weights
from packwise._modules import PackedEmbedding, PackedExperts, PackedLinear

_HUB_OPTIONS = ("cache_dir", "force_download", "proxies", "token", "local_files_only", "revision", "subfolder")
_LOADER_OPTIONS = ("trust_remote_code", "code_revision", "_from_auto", "_from_pipeline", "_commit_hash")
# Marks a config that transformers made from a file's metadata, as against one that the user passed.
_STOCK_CONFIG = "_from_gguf_metadata"

_exact = False
_unpatchers: list[Callable[[], object]] = []


def _resolve_file(source: Any, name: str, options: dict[str, Any]) -> str:
    """The path of a file in a folder or repository, with every other shard of it downloaded too."""
    if source and os.path.isfile(source):
        return str(source)
    name = os.fspath(name)
    if os.path.isfile(name) and (not source or os.path.isabs(name)):
        return name
    hub = {key: options[key] for key in _HUB_OPTIONS if options.get(key) is not None}
    if not os.path.isdir(source):
        for shard in _native.shard_names(name):
            cached_file(source, shard, **hub)
    path = cached_file(source, name, _raise_exceptions_for_missing_entries=not os.path.isfile(name), **hub)
    return path or name


class DdpIgnoredParameters:
    """The parameters that DistributedDataParallel need not broadcast: every process has read them from the file.

    A broadcast would write to them, and so give each process a private copy of every page. DDP asks the outermost
    module, and the wrappers of peft and `torch.compile` pass the question on, so this answers under their names too.
    """

    def __init__(self, model: Any) -> None:
        self.model = model

    def __iter__(self) -> Iterator[str]:
        parameters = self.model.named_parameters(remove_duplicate=False)
        names = [name for name, parameter in parameters if parameter.dtype == torch.uint8]
        return map("".join, itertools.product(("", "_orig_mod."), ("", "base_model.", "base_model.model."), names))


class PackedGgufQuantizer(HfQuantizer):
    """Replaces transformers' GGUF quantizer. For an architecture that packwise lacks, it changes into that class."""

    is_trainable = is_compileable = True

    def __init__(self, quantization_config: Any, **_: Any) -> None:
        super().__init__(quantization_config, pre_quantized=True)

    def update_device_map(self, device_map: Any) -> Any:
        if isinstance(device_map, str) and not torch.accelerator.is_available():
            # mmapped weights need no memory budget, so there is nothing to balance or offload.
            device_map = {"": "cpu"}
        if isinstance(device_map, dict):
            # On the CPU they are read from the disk already.
            device_map = {name: "cpu" if place == "disk" else place for name, place in device_map.items()}
        places = device_map.values() if isinstance(device_map, dict) else [device_map or "cpu"]
        self.other_devices = sorted({str(place) for place in places} - {"cpu"})
        return device_map

    def update_attn_implementation(self, config: Any) -> Any:
        self.attn_requested = config._attn_implementation is not None
        self.has_users_config = not vars(config).pop(_STOCK_CONFIG, False)
        # Otherwise transformers would look for a dtype by unpickling any file whose name does not end in .gguf.
        config.dtype = config.dtype or torch.float32
        return config

    def read_header(self, path: str) -> None:
        file = self.file = GgufFile(path)
        if file.description is not None or self.has_users_config:
            return
        if file.is_split:
            raise ValueError(
                f"transformers' loader would read only one shard of {path}, and packwise does not describe "
                f"{file.architecture!r} models. Pass the original model's config=, or merge the shards."
            )
        config, attn_requested, devices = self.quantization_config, self.attn_requested, self.other_devices
        self.__dict__.clear()
        self.__class__ = GgufHfQuantizer
        GgufHfQuantizer.__init__(self, config)
        self.attn_requested = attn_requested
        self.update_device_map(dict(enumerate(devices)))
        self.read_header(path)
        tensors, expands = file.tensors.values(), config.dequantize or not self.supported
        packed, dense = sum(t.size for t in tensors) / 1e9, sum(4 * math.prod(t.shape) for t in tensors) / 1e9
        cost = f" Its {packed:.3g} GB of weights expand to {dense:.3g} GB of memory in float32." if expands else ""
        warnings.warn(
            f"packwise does not know {file.architecture!r} models, so transformers' own loader takes the file.{cost}"
            " To keep it packed, pass the original model's config=.",
            stacklevel=3,
        )

    def get_new_dtype(self, *_: Any) -> None:
        return None

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        if self.file.description is None:
            from packwise._loading.name_mapping import links_by_name

            self.links = links_by_name(model, self.file)
        else:
            self.links = [weights.TensorLink(**link) for link in self.file.description["links"]]

    def get_state_dict(self, path: str, model: Any) -> dict[str, torch.Tensor]:
        keep_packed = not self.quantization_config.dequantize
        state = weights.load(model, self.file, self.__dict__.pop("links"), keep_packed=keep_packed, exact=_exact)
        for module in model.modules():
            if isinstance(module, (PackedLinear, PackedEmbedding, PackedExperts)):
                module._is_hf_initialized = True
        self.loaded = list(state)
        return state

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        file, loaded = self.__dict__.pop("file"), set(self.__dict__.pop("loaded"))
        self.path, model._packwise_origin = file.path, file.origin
        model._weight_conversions = None
        for module in model.modules():
            if isinstance(module, PackedLinear):
                module.move_permutations()
        if model.can_generate():
            model.generation_config.update(**tokenization.generation_settings(file))
        if not self.quantization_config.dequantize:
            for name, parameter in model.named_parameters():
                parameter.requires_grad_(parameter.requires_grad and name not in loaded)
            if file.description is not None and not self.attn_requested:
                model.set_attn_implementation(ATTENTION)
            disable_hub_kernels(model)
            model._ddp_params_and_buffers_to_ignore = DdpIgnoredParameters(model)
            _fusion.fuse(model)
        return model

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[None, dict[str, Any]]:
        """`save_pretrained` asks before it writes anything. With an adapter loaded, it saves only that."""
        if not model._hf_peft_config_loaded:
            raise ValueError(
                f"a packed model is its file, {self.path}, and has no checkpoint to save. Call "
                "packwise.save_gguf(model, tokenizer, path), or for a dense checkpoint load the file "
                "with quantization_config=GgufConfig(dequantize=True)"
            )
        return None, {}

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        raise NotImplementedError("load the file again with quantization_config=GgufConfig(dequantize=True)")


def _config_dict(stock: Any, cls: type, source: Any, **options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    if not options.get("gguf_file"):
        return stock(cls, source, **options)
    file = GgufFile(_resolve_file(source, options["gguf_file"], options))
    if file.description is not None:
        unused = {key: value for key, value in options.items() if key not in _HUB_OPTIONS + _LOADER_OPTIONS}
        return file.description["config"], unused
    try:
        config, unused = stock(cls, source, **options)
    except ValueError as error:
        raise ValueError(
            f"transformers cannot read this {file.architecture!r} file ({error}), and packwise describes only "
            f"{', '.join(_native.architectures())}. With the original model's config=, it may load by tensor names."
        ) from error
    return config | {_STOCK_CONFIG: True}, unused


def _checkpoint_files(stock: Any, **options: Any) -> Any:
    if not options["gguf_file"]:
        return stock(**options)
    return [
        _resolve_file(options["pretrained_model_name_or_path"], options["gguf_file"], options["download_kwargs"])
    ], None


def _conversions(stock: Any, *args: Any, **options: Any) -> Any:
    """Our state needs no renaming, and building transformers' table of renamings takes longer than loading does."""
    is_ours = any(isinstance(argument, PackedGgufQuantizer) for argument in (*args, *options.values()))
    return [] if is_ours else stock(*args, **options)


def _tokenizer(stock: Any, cls: type, pretrained_model_name_or_path: Any, *inputs: Any, **options: Any) -> Any:
    source = pretrained_model_name_or_path
    if not options.get("gguf_file"):
        return stock(cls, source, *inputs, **options)
    file = GgufFile(_resolve_file(source, options["gguf_file"], options))
    not_settings = (*_HUB_OPTIONS, *_LOADER_OPTIONS, "gguf_file", "config", "use_fast", "quantization_config")
    settings = {key: value for key, value in options.items() if key not in not_settings}
    try:
        return tokenization.tokenizer(file, **{"name_or_path": str(source)} | settings)
    except ValueError as error:
        if file.description is not None:
            raise
        warnings.warn(f"{error}. transformers' own reader takes the tokenizer.", stacklevel=2)
        return stock(cls, source, *inputs, **options)


def install(exact: bool) -> None:
    global _exact
    _exact = exact
    if not _unpatchers:
        _unpatchers.append(functools.partial(AUTO_QUANTIZER_MAPPING.update, gguf=AUTO_QUANTIZER_MAPPING["gguf"]))
        AUTO_QUANTIZER_MAPPING["gguf"] = PackedGgufQuantizer
        _unpatchers.append(patch(PreTrainedConfig, "_get_config_dict", _config_dict))
        _unpatchers.append(patch(modeling_utils, "_get_resolved_checkpoint_files", _checkpoint_files))
        _unpatchers.append(patch(modeling_utils, "get_model_conversion_mapping", _conversions))
        _unpatchers.append(patch(AutoTokenizer, "from_pretrained", _tokenizer))


def uninstall() -> None:
    while _unpatchers:
        _unpatchers.pop()()
