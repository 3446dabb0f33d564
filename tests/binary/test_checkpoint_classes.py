"""Checkpoints that wrap a model we know: Gemma 4's unified class, and the folders of sentence-transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from support import families, logits, mean_kl, packwise, refusal


def test_gemma4_unified_converts_to_its_text_model(tmp_path):
    settings = families.GEMMA4 | families.GEMMA4_HEADS | {"pad_token_id": 0}
    settings = {name: value for name, value in settings.items() if "per_layer_input" not in name}
    text = families.build(families.Case("gemma4_unified_text", settings), tmp_path / "text")
    vision = {"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 4, "patch_size": 2}
    config = transformers.Gemma4UnifiedConfig(text_config=text.config, vision_config=vision, audio_config={})
    whole = transformers.Gemma4UnifiedForConditionalGeneration(config).eval()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path / "whole")
    families.save_tokenizer(tmp_path / "whole")

    ids = families.encode(tmp_path / "whole", families.TEXT)
    with torch.no_grad():
        expected = whole(torch.tensor([ids])).logits[0].numpy()
    for folder in ["whole", "text"]:
        packwise("convert", tmp_path / folder, "-o", tmp_path / "model.gguf", "--type", "F32")
        assert mean_kl(expected, logits(tmp_path / "model.gguf", ids, "--exact")) < 1e-8


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    families.build(families.ENCODER, folder)
    (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": "<|endoftext|>"}))
    return folder


def saved(encoder, folder, after):
    """A model of the encoder and the modules that `after` gives, as the library saves it."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    model = SentenceTransformer(modules=[modules.Transformer(str(encoder)), *after(modules)], device="cpu")
    model.save(str(folder), create_model_card=False)
    # The library would save the tokenizer as BERT's.
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copy(encoder / name, folder)
    return model


def test_a_pooling_module_is_found_wherever_it_is(encoder, tmp_path):
    model = saved(encoder, tmp_path / "model", lambda m: [m.Dropout(), m.Pooling(64, "lasttoken"), m.Normalize()])
    assert (tmp_path / "model/2_Pooling").is_dir()
    packwise("convert", tmp_path / "model", "-o", tmp_path / "model.gguf", "--type", "F32")
    ids = torch.tensor([families.encode(encoder, families.TEXT)])
    with torch.no_grad():
        features = model[0]({"input_ids": ids, "attention_mask": torch.ones_like(ids)})
        expected = model[3](model[2](features))["sentence_embedding"][0]
    [ours] = logits(tmp_path / "model.gguf", ids[0].tolist(), "--embedding", "--exact")
    np.testing.assert_allclose(ours / np.linalg.norm(ours), expected, atol=1e-5)

    shutil.rmtree(tmp_path / "model/2_Pooling")
    assert "2_Pooling" in refusal("convert", tmp_path / "model", "-o", tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("cause", "after"),
    [
        ("Dense", lambda m: [m.Pooling(64), m.Normalize(), m.Dense(64, 32)]),
        ("ReLU", lambda m: [m.Pooling(64), m.Dense(64, 32, activation_function=torch.nn.ReLU())]),
        ("use_residual", lambda m: [m.Pooling(64), m.Dense(64, 64, use_residual=True)]),
        ("LayerNorm", lambda m: [m.Pooling(64), m.LayerNorm(64)]),
        ("WeightedLayerPooling", lambda m: [m.WeightedLayerPooling(64, 2, 1), m.Pooling(64)]),
        ("max", lambda m: [m.Pooling(64, ("mean", "max"))]),
    ],
)
def test_whatever_else_changes_the_vectors_is_refused(encoder, tmp_path, cause, after):
    saved(encoder, tmp_path / "model", after)
    assert cause in refusal("convert", "model", "-o", "model.gguf", cwd=tmp_path)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("sentence_bert_config.json", {"do_lower_case": True}, "do_lower_case"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "transformer_task"),
        ("sentence_bert_config.json", {"query_length": 8}, "query_length"),
        ("config_sentence_transformers.json", {"default_prompt_name": "q"}, "not among its prompts"),
        ("config_sentence_transformers.json", {"truncate_dim": 0}, "truncate_dim"),
        ("modules.json", [{"path": "", "type": "custom_st.Transformer"}], "custom_st.Transformer"),
        ("modules.json", [{"path": "", "type": "sentence_transformers.models.Router"}], "Router"),
        ("modules.json", [{"path": "../other", "type": "sentence_transformers.models.Pooling"}], "outside"),
    ],
)
def test_older_and_custom_folders_are_checked_too(encoder, tmp_path, file, content, cause):
    shutil.copytree(encoder, tmp_path / "model")
    (tmp_path / "model" / file).write_text(json.dumps(content))
    assert cause in refusal("convert", "model", "-o", "model.gguf", cwd=tmp_path)
