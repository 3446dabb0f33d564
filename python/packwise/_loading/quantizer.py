"""The quantizer through which transformers loads a GGUF file's weights."""

import math
import warnings
from typing import Any

import torch
from transformers.quantizers.quantizer_gguf import GgufHfQuantizer

from packwise import _fusion
from packwise._gguf import GgufFile
from packwise._integrations import hf
from packwise._integrations.quantizer import PackwiseQuantizer
from packwise._loading import mps, tokenization, vision, weights
from packwise._loading.links import TensorLink
from packwise._modules import replace

# Marks a config that transformers made from a file's metadata, as against one that the user passed.
STOCK_CONFIG = "_from_gguf_metadata"


def _refuse_encoded_weights(file: GgufFile) -> None:
    """Only a description applies these. transformers' loader would pass over them, and compute another model."""
    keys = [key for key in file.header.keys() if key.startswith("prism.")]  # noqa: SIM118 (it is no dict)
    scales = [name for name in file.tensors if name.endswith(".scale")]
    if keys or scales:
        raise ValueError(
            f"{file.path} has {(keys or scales)[0]}, which packwise applies only in the architectures that it "
            f"describes, and {file.architecture!r} is not one of them. Use a file of another quantization."
        )


class PackedGgufQuantizer(PackwiseQuantizer):
    """Replaces transformers' GGUF quantizer. For an architecture that packwise lacks, it changes into that class."""

    def __init__(self, quantization_config: Any, **_: Any) -> None:
        super().__init__(quantization_config, pre_quantized=True)

    def update_device_map(self, device_map: Any) -> Any:
        if device_map is None and not self.quantization_config.dequantize and mps.is_default_device():
            device_map = {"": torch.device("mps")}
        if isinstance(device_map, str) and not torch.accelerator.is_available():
            # mmapped weights need no memory budget, so there is nothing to balance or offload.
            device_map = {"": "cpu"}
        if isinstance(device_map, dict):
            # On the CPU they are read from the disk already.
            device_map = {name: "cpu" if place == "disk" else place for name, place in device_map.items()}
        places = device_map.values() if isinstance(device_map, dict) else [device_map or "cpu"]
        self.other_devices = sorted({str(place) for place in places} - {"cpu"})
        self.is_on_mps = all(map(mps.is_device, places))
        return device_map

    def update_attn_implementation(self, config: Any) -> Any:
        self.attn_requested = config._attn_implementation is not None
        self.has_users_config = not vars(config).pop(STOCK_CONFIG, False)
        self.projector_path = vars(config).pop(vision.PROJECTOR_PATH, None)
        # Otherwise transformers would look for a dtype by unpickling any file whose name does not end in .gguf.
        config.dtype = config.dtype or torch.float32
        return config

    def read_header(self, path: str) -> None:
        file = self.file = GgufFile(path)
        if file.description is not None:
            return
        _refuse_encoded_weights(file)
        if self.has_users_config:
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
        elif self.projector_path:
            projector = GgufFile(self.projector_path, language_model=self.file)
            self.links, model._packwise_projector_origin = vision.links(self.file, projector), projector.origin
            # The two files' names differ, and each tensor knows its own file.
            self.file.tensors |= projector.tensors
        else:
            self.links = [TensorLink(**link) for link in self.file.description["links"]]

    def get_state_dict(self, path: str, model: Any) -> dict[str, torch.Tensor]:
        prepare = mps.prepared if self.is_on_mps else lambda matrix: matrix
        links, is_dense = self.__dict__.pop("links"), self.quantization_config.dequantize
        state = weights.load(model, self.file, links, self.exact, None if is_dense else prepare)
        self.loaded = list(state)
        return state

    def after_loading(self, model: Any, missing: set[str]) -> None:
        loaded = set(self.__dict__.pop("loaded", ()))
        if not loaded or self.quantization_config.dequantize:
            return
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(parameter.requires_grad and name not in loaded)
        for _, module in replace.packed_modules(model):
            module.follow_blocks()
        if self.weights == "float":
            replace.use_float_weights(model)
            # transformers refuses `half()` and `float()` for a model that says it is quantized.
            model.is_quantized = False
        replace.watch_for_analysis(model, self.exact)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        file = self.__dict__.pop("file")
        self.path, model._packwise_origin = file.path, file.origin
        model._weight_conversions = None
        if model.can_generate():
            model.generation_config.update(**tokenization.generation_settings(file))
        if self.quantization_config.dequantize:
            if self.is_on_mps:
                mps.use_ggml_layers(model, file, choose_attention=False)
            return model
        model._ddp_params_and_buffers_to_ignore = replace.DdpIgnoredParameters(model)
        if file.description is not None and not self.attn_requested:
            hf.use_our_attention(model)
        if self.is_on_mps:
            mps.use_ggml_layers(model, file, choose_attention=not (self.attn_requested or self.exact))
        else:
            hf.disable_hub_kernels(model)
            _fusion.fuse(model)
        return model
