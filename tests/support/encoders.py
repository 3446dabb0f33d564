"""A tiny random checkpoint for each encoder and classifier, with a tokenizer of the kind that the family has.

As in `families`, settings differ from the defaults, norms are random, and the text is longer than every window.
"""

import json
import string
from dataclasses import dataclass, field

from support import families

QUERY = "which fox jumps?"
TEXT = families.TEXT.lower()

SIZES = {
    "vocab_size": families.VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 640,
}


def rope(**bases):
    return {f"{kind}_attention": {"rope_type": "default", "rope_theta": base} for kind, base in bases.items()}


BERT = {"layer_norm_eps": 3e-4, "type_vocab_size": 3}
ROBERTA = {"layer_norm_eps": 3e-4, "type_vocab_size": 1, "pad_token_id": 1}
NOMIC = BERT | {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}}
NOMICS_OWN = {"layer_norm_epsilon": 3e-4, "rotary_emb_base": 300, "rotary_emb_fraction": 1.0, "prenorm": False}
MODERN = {
    "num_hidden_layers": 4,
    "norm_eps": 3e-4,
    "local_attention": 14,
    "global_attn_every_n_layers": 2,
    "rope_parameters": rope(full=900.0, sliding=70.0),
    **dict.fromkeys(["bos_token_id", "cls_token_id"], 0),
    **dict.fromkeys(["eos_token_id", "sep_token_id"], 2),
    "pad_token_id": 1,
}
OLDER_MODERN = {"rope_parameters": None, "layer_types": None, "global_attn_every_n_layers": 2}
OLDER_MODERN |= {"global_rope_theta": 900.0, "local_rope_theta": 70.0}
GEMMA = {
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "rms_norm_eps": 3e-4,
    "sliding_window": 18,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": rope(full=900.0, sliding=70.0),
    "use_bidirectional_attention": True,
    "pad_token_id": 1,
}
QWEN3 = {"num_key_value_heads": 1, "head_dim": 32, "rms_norm_eps": 3e-4, "pad_token_id": 1}
CLASSIFIER = "AutoModelForSequenceClassification"
ONE_LABEL = {"num_labels": 1}


@dataclass
class Case:
    model_type: str
    settings: dict
    tokenizer: str
    auto: str = "AutoModel"
    on_disk: dict = field(default_factory=dict)
    """Changes to the saved config.json, for the spellings of older checkpoints. None removes a setting."""


EMBEDDERS = {
    "bert": Case("bert", BERT, "wordpiece", "AutoModelForMaskedLM"),
    "roberta": Case("roberta", ROBERTA, "roberta"),
    "xlm-roberta": Case("xlm-roberta", ROBERTA, "unigram", "AutoModelForMaskedLM"),
    "nomic-bert": Case("nomic_bert", NOMIC, "wordpiece", on_disk=NOMICS_OWN),
    "modern-bert": Case("modernbert", MODERN, "bpe", "AutoModelForMaskedLM", OLDER_MODERN),
    "modern-bert-silu": Case(
        "modernbert",
        MODERN | {"hidden_activation": "silu", "layer_types": ["sliding_attention", "full_attention"] * 2},
        "bpe",
    ),
    "gemma-embedding": Case("gemma3_text", GEMMA, "bpe"),
}
CLASSIFIERS = {
    "bert": Case("bert", BERT | ONE_LABEL, "wordpiece", CLASSIFIER),
    "xlm-roberta": Case("xlm-roberta", ROBERTA | ONE_LABEL, "unigram", CLASSIFIER),
    "modern-bert": Case("modernbert", MODERN | ONE_LABEL | {"classifier_pooling": "mean"}, "bpe", CLASSIFIER),
    "modern-bert-labels": Case(
        "modernbert",
        MODERN | {"num_labels": 3, "classifier_activation": "silu", "classifier_bias": True},
        "bpe",
        CLASSIFIER,
    ),
    "qwen3": Case("qwen3", QWEN3 | ONE_LABEL, "qwen", CLASSIFIER),
}
QWEN3_LM = Case("qwen3", QWEN3, "qwen", "AutoModelForCausalLM")


def build(case, folder):
    """Save the case's checkpoint in `folder`, and return the float32 model and its tokenizer."""
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(case.model_type, **json.loads(json.dumps(SIZES | case.settings)))
    torch.manual_seed(0)
    model = getattr(transformers, case.auto).from_config(config, attn_implementation="eager").eval()
    for values in model.state_dict().values():
        noise = torch.randn(values.shape)
        values.copy_(values + 0.2 * noise if values.ndim == 1 else noise * values.shape[-1] ** -0.5)
    model.save_pretrained(folder)
    saved = json.loads((folder / "config.json").read_text()) | case.on_disk
    kept = {name: value for name, value in saved.items() if value is not None or name not in case.on_disk}
    (folder / "config.json").write_text(json.dumps(kept))
    tokenizer = _tokenizer(case.tokenizer)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def _tokenizer(kind):
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    letters = string.ascii_lowercase + string.digits + ",.?:"
    if kind == "wordpiece":
        tokens = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters), "the"]
        return transformers.BertTokenizer({token: index for index, token in enumerate(tokens)})
    specials = ["<s>", "<pad>", "</s>", "<unk>"]
    if kind == "unigram":
        pieces = [(piece, -3.0 - index / 8) for index, piece in enumerate(["▁", "▁the", "he", "▁fo", "ox", *letters])]
        return transformers.XLMRobertaTokenizer([*((token, 0.0) for token in specials), *pieces, ("<mask>", 0.0)])

    if kind == "qwen":
        specials = ["<|im_start|>", "<pad>", "<|im_end|>", "<think>"]
    tokens = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ye", "yes", "no"]
    merges = [("y", "e"), ("ye", "s"), ("n", "o")]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(specials)
    if kind == "roberta":
        backend.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    elif kind == "bpe":
        ends = [("<s>", 0), ("</s>", 2)]
        backend.post_processor = processors.TemplateProcessing("<s> $A </s>", "<s> $A </s> $B </s>", ends)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token=specials[2])
