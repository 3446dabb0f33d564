"""A tokenizer and a generation config as GGUF metadata: all of them, or what differs from the model's file."""

import json
import tempfile
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packwise._gguf import GgufFile
from packwise._loading import tokenization

_TEMPLATE = "tokenizer.chat_template"
_PADDING = "tokenizer.ggml.padding_token_id"
_IDS = {"bos": "tokenizer.ggml.bos_token_id", "eos": "tokenizer.ggml.eos_token_id", "pad": _PADDING}
_END_IDS = ("eos_token_id", "eos_token_ids", "eot_token_id", "eom_token_id", "stop_token_id", "stop_token_ids")
_SHARING_A_KEY = ({"do_sample", "temperature"}, {"suppress_tokens", "bad_words_ids"})


def import_tokenizer(export: Any, model: Any, tokenizer: Any) -> None:
    if tokenizer is None:
        raise ValueError("this model has no GGUF file to take a tokenizer from; pass its tokenizer")
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        # Both list tokens that end a turn, and the second has the sampling defaults.
        Path(folder, "config.json").write_text(model.config.to_json_string(), "utf-8")
        if generation := getattr(model, "generation_config", None):
            Path(folder, "generation_config.json").write_text(generation.to_json_string(), "utf-8")
        export.import_tokenizer(folder)


def amend_generation(export: Any, model: Any, base: GgufFile | None) -> None:
    """Writes the generation settings that differ from the file's, and warns of those that GGUF cannot hold."""
    if not (generation := getattr(model, "generation_config", None)):
        return
    settings = json.loads(generation.to_json_string())
    # Without a file, `import_tokenizer` has joined these ends to those of the tokenizer and the config.
    loaded = tokenization.generation_settings(base, warn=False) if base else {n: settings.get(n) for n in _END_IDS}
    changed = {name for name, value in settings.items() if value != loaded.get(name)}
    for group in _SHARING_A_KEY:
        if changed & group:
            changed |= group
    if warning := export.amend_generation(json.dumps({name: settings.get(name) for name in changed})):
        warnings.warn(warning, stacklevel=4)


@dataclass
class TokenizerChanges:
    added: list[tuple[int, str, bool]] = field(default_factory=list)
    """Each new token's id, its text, and whether it is special."""
    keys: dict[str, Any] = field(default_factory=dict)

    def affecting_results(self) -> list[str]:
        """Training scripts set a padding token as a matter of course, and no result depends on it."""
        return [f"the token {text!r}" for _, text, _ in self.added] + [key for key in self.keys if key != _PADDING]

    def apply(self, export: Any, base: GgufFile) -> None:
        rows = json.loads(export.describe())["config"]["vocab_size"]
        if beyond := [text for id, text, _ in self.added if id >= rows]:
            warnings.warn(f"the model has no embeddings for {beyond}, so these tokens are left out", stacklevel=4)
        for key, value in self.keys.items():
            if not isinstance(value, int) or value < rows:
                export.set(key, value)
        if len(self.added) > len(beyond) or rows != base.tensors["token_embd.weight"].shape[0]:
            export.amend_vocabulary(self.added)


def _templates(tokenizer: Any) -> dict[str, Any]:
    template = tokenizer.chat_template
    named = template if isinstance(template, dict) else {"default": template} if template else {}
    keys: dict[str, Any] = {_TEMPLATE if name == "default" else f"{_TEMPLATE}.{name}": named[name] for name in named}
    others = sorted(named.keys() - {"default"})
    return keys | ({f"{_TEMPLATE}s": others} if others else {})


def changes(base: GgufFile, tokenizer: Any) -> TokenizerChanges:
    """What a tokenizer has that the file's lacks. It may be the file's own, or the original model's."""
    found = TokenizerChanges()
    if tokenizer is None:
        return found
    own, added = tokenization.tokenizer(base), tokenizer.added_tokens_decoder
    texts = {id: text for text, id in own.get_vocab().items()}
    for text, id in sorted(tokenizer.get_vocab().items(), key=lambda item: item[1]):
        # A file spells added runs of spaces as spaces, where a checkpoint has SentencePiece's mark.
        if texts.get(id, "").replace("▁", " ") == text.replace("▁", " "):
            continue
        if id not in added:
            raise ValueError(
                f"this is not the tokenizer of {base.path}: its token {id} is {text!r}, and the file's is "
                f"{texts.get(id)!r}. Pass the model's own, or None to keep the file's"
            )
        found.added.append((id, text, added[id].special))
    for role, key in _IDS.items():
        if (id := getattr(tokenizer, f"{role}_token_id")) not in (None, getattr(own, f"{role}_token_id")):
            found.keys[key] = id
    if new := _templates(tokenizer):
        old = _templates(own)
        found.keys |= {key: new.get(key) for key in old | new if old.get(key) != new.get(key)}
    return found
