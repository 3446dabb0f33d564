"""A tiny random multimodal checkpoint for each projector, with its processor, and pictures to show it."""

import base64
import contextlib
import json
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

from support import families, models
from support.binary import BINARY, packwise

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SYSTEM = "Be brief."
VOCABULARY = 352
NORMALIZED = {"image_mean": [0.45, 0.5, 0.4], "image_std": [0.3, 0.25, 0.35]}
TOWER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}


@dataclass
class Case:
    model_type: str
    text: families.Case
    vision: dict
    processor: str
    image_processor: tuple[str, dict]
    template: str
    tokens: list[str]
    """Its special tokens. The first is the one in the place of each embedding."""
    settings: dict = field(default_factory=dict)
    """For the top of its config. A value that is one of `tokens` stands for its id."""
    named_tokens: dict = field(default_factory=dict)
    processor_settings: dict = field(default_factory=dict)
    """For the processor. A value that ends in "Processor" or "Extractor" stands for an instance of that class."""
    plain_tokens: tuple[str, ...] = ()


def qwen(model_type, text, deepstack, template):
    vision = {"depth": 3, "hidden_size": 64, "intermediate_size": 80, "num_heads": 2, "patch_size": 8}
    vision |= {"out_hidden_size": 64, "num_position_embeddings": 36} | deepstack
    sizes = {"patch_size": 8, "size": {"shortest_edge": 4 * 16**2, "longest_edge": 40 * 16**2}}
    tokens = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>", "<|im_start|>", "<|im_end|>"]
    names = ["image_token_id", "vision_start_token_id", "vision_end_token_id", "video_token_id"]
    image_processor = ("Qwen2VLImageProcessor", NORMALIZED | sizes)
    ids, parts = dict(zip(names, tokens, strict=False)), {"video_processor": "Qwen3VLVideoProcessor"}
    return Case(model_type, text, vision, "Qwen3VLProcessor", image_processor, template, tokens, ids, {}, parts)


def gemma4(model_type, name, text, vision):
    tokens = [
        "<|image|>",
        "<|image>",
        "<image|>",
        "<|video|>",
        "<|audio|>",
        "<|audio>",
        "<audio|>",
        "<|turn>",
        "<turn|>",
    ]
    roles = dict(zip(["image", "boi", "eoi", "video", "audio"], tokens, strict=False))
    return Case(
        model_type,
        text,
        vision | {"patch_size": 8, "pooling_kernel_size": 2, "rms_norm_eps": 2e-4},
        f"{name}Processor",
        (f"{name}ImageProcessor", {"patch_size": 8, "pooling_kernel_size": 2, "max_soft_tokens": 70}),
        "gemma4",
        tokens,
        {f"{role}_token_id": token for role, token in roles.items()},
        {f"{role}_token": token for role, token in (roles | {"boa": "<|audio>", "eoa": "<audio|>"}).items()},
        {"video_processor": f"{name}VideoProcessor", "feature_extractor": f"{name}AudioFeatureExtractor"},
    )


def pixtral(model_type, text, activation, merge, settings):
    return Case(
        model_type,
        text,
        TOWER | {"model_type": "pixtral", "image_size": 96, "hidden_act": activation},
        "PixtralProcessor",
        ("PixtralImageProcessor", {"patch_size": 8, "size": {"longest_edge": 96}}),
        "mistral_medium_3_5",
        ["[IMG]", "[IMG_BREAK]", "[IMG_END]", "[INST]", "[/INST]"],
        {"image_token_index": "[IMG]", "vision_feature_layer": -1} | settings,
        processor_settings={"patch_size": 8, "spatial_merge_size": merge},
    )


def text_model(model_type, *settings):
    return families.Case(model_type, {name: value for each in settings for name, value in each.items()})


MROPE = families.rope("default", mrope_section=[6, 5, 5], mrope_interleaved=True) | {"num_hidden_layers": 3}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
DEEPSTACK = {"deepstack_visual_indexes": [0, 2]}
GEMMA4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 160}
UNIFIED_TOWER = {"mm_embed_dim": 96, "output_proj_dims": 96, "mm_posemb_size": 80}
GEMMA4_TEXT = families.GEMMA4 | {"vocab_size_per_layer_input": VOCABULARY, "pad_token_id": 256}
BOTH_WAYS = {"use_bidirectional_attention": "vision"}
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA3_TOKENS = {"image": "<image_soft_token>", "boi": "<start_of_image>", "eoi": "<end_of_image>"}
LFM2_SIZES = {"encoder_patch_size": 8, "tile_size": 64, "min_image_tokens": 4, "max_image_tokens": 16, "max_tiles": 6}
GRID = [(row, column) for row in range(1, 7) for column in range(1, 7)]

CASES = {
    "qwen3_vl": qwen("qwen3_vl", text_model("qwen3_vl_text", MROPE), DEEPSTACK, "qwen3_vl"),
    "qwen3_vl_moe": qwen("qwen3_vl_moe", text_model("qwen3_vl_moe_text", MROPE, EXPERTS), DEEPSTACK, "qwen3_vl"),
    "qwen3_5": qwen("qwen3_5", text_model("qwen3_5_text", families.QWEN35), {}, "qwen3_5_think"),
    "gemma3": Case(
        "gemma3",
        text_model("gemma3_text", families.GEMMA3, {"final_logit_softcapping": None}),
        TOWER | {"image_size": 96, "layer_norm_eps": 2e-4, "vision_use_head": False},
        "Gemma3Processor",
        ("Gemma3ImageProcessor", NORMALIZED | {"size": {"height": 96, "width": 96}}),
        "gemma3",
        [*GEMMA3_TOKENS.values(), "<start_of_turn>", "<end_of_turn>"],
        {f"{role}_token_index": token for role, token in GEMMA3_TOKENS.items()} | {"mm_tokens_per_image": 36},
        {f"{role}_token": token for role, token in GEMMA3_TOKENS.items()},
        {"image_seq_length": 36},
    ),
    "gemma4": gemma4(
        "gemma4",
        "Gemma4",
        text_model("gemma4_text", GEMMA4_TEXT, families.GEMMA4_SHARING),
        GEMMA4_TOWER | {"use_clipped_linears": True},
    ),
    "gemma4-both-ways": gemma4(
        "gemma4",
        "Gemma4",
        text_model("gemma4_text", GEMMA4_TEXT, families.GEMMA4_HEADS, BOTH_WAYS),
        GEMMA4_TOWER | {"standardize": True},
    ),
    "gemma4_unified": gemma4(
        "gemma4_unified",
        "Gemma4Unified",
        text_model("gemma4_unified_text", GEMMA4_TEXT, families.GEMMA4_HEADS, BOTH_WAYS, {"sliding_window": 80}),
        UNIFIED_TOWER,
    ),
    "idefics3": Case(
        "idefics3",
        text_model("llama"),
        TOWER | {"image_size": 32, "layer_norm_eps": 2e-4},
        "Idefics3Processor",
        ("Idefics3ImageProcessor", NORMALIZED | {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}),
        "smolvlm",
        ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
        + [f"<row_{row}_col_{column}>" for row, column in GRID],
        {"image_token_id": "<image>", "scale_factor": 2, "pad_token_id": 256},
        processor_settings={"image_seq_len": 4},
        plain_tokens=("\n\n",),
    ),
    "lfm2_vl": Case(
        "lfm2_vl",
        text_model("lfm2", families.LFM2, {"head_dim": 16}),
        TOWER | {"num_patches": 36, "layer_norm_eps": 2e-4, "vision_use_head": False},
        "Lfm2VlProcessor",
        ("Lfm2VlImageProcessor", NORMALIZED | LFM2_SIZES),
        "lfm2_2_5_vl",
        ["<image>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>", "<|im_start|>", "<|im_end|>"]
        + [f"<|img_row_{row}_col_{column}|>" for row, column in GRID],
        {"image_token_id": "<image>", "projector_hidden_size": 96},
    ),
    "mistral3": pixtral("mistral3", text_model("mistral", {"sliding_window": None}), "silu", 2, {}),
    "pixtral": pixtral(
        "llava", text_model("mistral", {"sliding_window": None}), "gelu", 1, {"vision_feature_select_strategy": "full"}
    ),
}
VARIANTS = {
    # Engines differ on whether an image's tokens see ahead in global layers. In the last, no later token can tell.
    "gemma4_unified-two-layers": gemma4(
        "gemma4_unified",
        "Gemma4Unified",
        text_model("gemma4_unified_text", GEMMA4_TEXT, families.GEMMA4_HEADS, BOTH_WAYS, TWO_LAYERS),
        UNIFIED_TOWER,
    ),
    "gemma4-two-layers": gemma4(
        "gemma4",
        "Gemma4",
        text_model("gemma4_text", GEMMA4_TEXT, families.GEMMA4_HEADS, BOTH_WAYS, TWO_LAYERS),
        GEMMA4_TOWER | {"standardize": True, "use_clipped_linears": True},
    ),
}
"""Cases for one test each."""


def build(case, folder):
    """Save the case's checkpoint and processor in `folder`, and return the float32 model and that processor."""
    import torch
    import transformers

    families.save_tokenizer(folder)
    special = {"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), **special)
    tokenizer.add_tokens(case.tokens, special_tokens=True)
    tokenizer.add_tokens(list(case.plain_tokens))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer, **special, **case.named_tokens
    )
    parts = {
        name: getattr(transformers, value)() if isinstance(value, str) else value
        for name, value in case.processor_settings.items()
    }
    name, settings = case.image_processor
    parts |= {"image_processor": getattr(transformers, name)(**settings), "tokenizer": tokenizer}
    processor = getattr(transformers, case.processor)(**parts, chat_template=models.chat_template(case.template))
    processor.save_pretrained(folder)

    ids = {token: tokenizer.convert_tokens_to_ids(token) for token in case.tokens}
    text = case.text.base | {"vocab_size": VOCABULARY, "max_position_embeddings": 2048} | case.text.settings
    settings = {name: ids.get(value, value) for name, value in case.settings.items()}
    settings |= {"text_config": text | {"model_type": case.text.model_type}, "vision_config": case.vision}
    config = transformers.AutoConfig.for_model(case.model_type, **json.loads(json.dumps(settings)))
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    for name, values in model.state_dict().items():
        if name.endswith(("_min", "_max")):
            values.fill_((1.5 + torch.rand(())) * (1 if name.endswith("_max") else -1))
        elif name.endswith(("std_bias", "std_scale")):
            values.copy_(0.2 * torch.randn(values.shape) + name.endswith("scale"))
        elif values.ndim == 1:
            values += 0.2 * torch.randn(values.shape)
        else:
            fan_in = values[0].numel() if values.ndim > 3 else values.shape[-1]
            values.copy_(torch.randn(values.shape) * fan_in**-0.5)
        # Gemma 4's attention has no scale but this norm's.
        values *= 0.2 if case.model_type.startswith("gemma4") and name.endswith("k_norm.weight") else 1
    model.save_pretrained(folder)
    return model, processor


def converted(case, folder):
    """The case's model and processor, its files, and a question about two pictures with the model's logits for it."""
    import torch

    (checkpoint := folder / "checkpoint").mkdir()
    model, processor = build(case, checkpoint)
    files = {kind: folder / f"m-{kind}.gguf" for kind in ["F32", "Q8_0"]}
    for kind, path in files.items():
        packwise("convert", checkpoint, "-o", path, "--type", kind)
    wide, tall = pictures(folder)
    parts = ["Look:", wide, "and", tall, "What is in these two pictures, and how do they differ?"]
    with resizing_with_pillow():
        given = inputs(processor, question(*parts))
    with torch.no_grad():
        dense = model(**given).logits[0].numpy()
    return SimpleNamespace(
        case=case,
        checkpoint=checkpoint,
        model=model,
        processor=processor,
        float32=files["F32"],
        packed=files["Q8_0"],
        pictures=[wide, tall],
        image_flags=["--image", wide, "--image", tall],
        parts=parts,
        inputs=given,
        ids=given["input_ids"][0].tolist(),
        dense=dense,
    )


def smolvlm_checkpoint():
    import huggingface_hub

    return Path(huggingface_hub.snapshot_download(SMOLVLM, allow_patterns=["*.json", "model.safetensors"]))


def photograph(name):
    """The path of one of scikit-image's pictures."""
    import skimage

    return Path(skimage.__file__).parent / "data" / name


def pictures(folder):
    """Two small PNG files of different shapes."""
    from PIL import Image

    paths = [folder / "wide.png", folder / "tall.png"]
    Image.open(photograph("chelsea.png")).convert("RGB").resize((151, 100)).save(paths[0])
    Image.open(photograph("astronaut.png")).convert("RGB").crop((150, 20, 310, 250)).resize((53, 75)).save(paths[1])
    return paths


def question(*parts):
    """A conversation of one question, as a processor takes it. A part that is a path is an image."""
    from PIL import Image

    content = [{"type": "image", "image": Image.open(p)} if isinstance(p, Path) else text_part(p) for p in parts]
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": content}]


def request(*parts):
    """The same in OpenAI's protocol."""
    content = [image_part(part) if isinstance(part, Path) else text_part(part) for part in parts]
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": content}]


def text_part(text):
    return {"type": "text", "text": text}


def image_part(path, **options):
    return {"type": "image_url", "image_url": {"url": data_url(path), **options}}


def encoded(path):
    return base64.b64encode(path.read_bytes()).decode()


def data_url(path):
    return f"data:image/png;base64,{encoded(path)}"


def inputs(processor, messages):
    if "Idefics3" in type(processor).__name__:  # its template drops a content that is a string
        messages = [m | {"content": [text_part(SYSTEM)]} if m["role"] == "system" else m for m in messages]
    return processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )


@contextlib.contextmanager
def resizing_with_pillow():
    """Processors resize with torchvision, which may round a level differently. In here they get Pillow's pixels."""
    import torch
    from PIL import Image
    from torchvision.transforms.v2 import functional

    def resize(image, size, interpolation, antialias=True):
        name = getattr(interpolation, "name", None) or Image.Resampling(interpolation).name
        planes = [Image.fromarray(plane.numpy()) for plane in image.flatten(0, -3)]
        # Pillow chooses the order of its passes, and torchvision takes the width first.
        planes = [plane.resize((size[1], plane.height), Image.Resampling[name]) for plane in planes]
        resized = [np.array(plane.resize((size[1], size[0]), Image.Resampling[name])) for plane in planes]
        return torch.from_numpy(np.stack(resized)).view(*image.shape[:-2], *size)

    with mock.patch.object(functional, "resize", resize):
        yield


def tiles(projector, image):
    """The tiles that we make of an image, each [height, width, 3]."""
    data = subprocess.run([BINARY.with_name("image-tiles"), projector, image], capture_output=True, check=True).stdout
    found = []
    while data:
        line, data = data.split(b"\n", 1)
        width, height = map(int, line.split())
        found.append(np.frombuffer(data, np.uint8, 3 * width * height).reshape(height, width, 3))
        data = data[3 * width * height :]
    return found


def projector_of(path):
    return path.with_name(f"mmproj-{path.name}")
