"""What sentence-transformers does around a model survives `convert`, for the binary and for the library itself."""

import gguf
import huggingface_hub
import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules as m

import packwise as library
from support import awkward_files, door, encoders, llama_cpp, logits, packwise, refusal, vocabularies
from support.encoders import QUERY, TEXT

TEXTS = [TEXT, QUERY]
PAIRS = [(QUERY, TEXT), (TEXT, QUERY), (TEXT, TEXT * 7)]
PROMPTS = {"prompts": {"query": "ask: ", "a.b": "tell: "}, "default_prompt_name": "a.b"}
PAIR_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>{% endfor %}"
    '{% if add_generation_prompt %}<|im_start|>"so"\n{% endif %}'
)


def convert(folder):
    packwise("convert", folder, "-o", path := folder.with_suffix(".gguf"), "--type", "F32")
    return path


def load(cls, path, **options):
    with door.enabled(exact=True):
        return cls(str(path), device="cpu", **options)


def pooled(path, ids):
    return logits(path, ids, "--embedding", "--exact")[0]


def linear(inputs, outputs):
    return m.Dense(inputs, outputs, bias=False, activation_function=torch.nn.Identity())


def embedder(case, folder, after, **settings):
    encoders.build(case, folder / "base")
    torch.manual_seed(1)
    transformer = m.Transformer(str(folder / "base"), max_seq_length=48)
    model = SentenceTransformer(modules=[transformer, *after()], device="cpu", **settings)
    model.save(str(folder / "model"), create_model_card=False)
    return model, convert(folder / "model")


@pytest.mark.parametrize(
    ("case", "after", "settings"),
    [
        (encoders.EMBEDDERS["xlm-roberta"], lambda: [m.Pooling(64, "cls"), m.Dense(64, 48), m.Normalize()], PROMPTS),
        (encoders.EMBEDDERS["gemma-embedding"], lambda: [m.Pooling(64), linear(64, 96), linear(96, 64)], {}),
        (encoders.EMBEDDERS["nomic-bert"], lambda: [m.Pooling(64), m.Normalize()], {"truncate_dim": 24}),
        (encoders.EMBEDDERS["bert"], lambda: [m.Pooling(64, include_prompt=False)], PROMPTS),
        (encoders.QWEN3_LM, lambda: [m.Pooling(64, "lasttoken"), m.Dense(64, 32, True, torch.nn.GELU())], PROMPTS),
    ],
    ids=["tanh", "two-dense", "truncate_dim", "include_prompt", "decoder"],
)
def test_a_converted_model_gives_the_same_vectors(case, after, settings, tmp_path):
    model, path = embedder(case, tmp_path, after, **settings)
    loaded = load(SentenceTransformer, path)
    for options in [{}, {"prompt_name": "query"}, {"prompt": ""}]:
        np.testing.assert_allclose(loaded.encode(TEXTS, **options), model.encode(TEXTS, **options), atol=2e-5)

    ours = pooled(path, model.tokenizer(QUERY).input_ids)
    if isinstance(model[-1], m.Normalize) and not model.truncate_dim:
        ours /= np.linalg.norm(ours)
    np.testing.assert_allclose(ours, model.encode(QUERY, prompt=""), atol=2e-5)


def test_dense_modules_are_in_llama_cpps_layout_and_survive_saving(tmp_path):
    case, after = encoders.EMBEDDERS["gemma-embedding"], lambda: [m.Pooling(64), linear(64, 96), linear(96, 64)]
    model, path = embedder(case, tmp_path, after)
    np.testing.assert_allclose(llama_cpp.embeddings(path, [QUERY]), model.encode([QUERY]), atol=2e-3)

    base = door.load(path, auto="AutoModel")
    base.config.max_position_embeddings = 100
    library.save_gguf(base, None, tmp_path / "saved.gguf")
    found = pooled(tmp_path / "saved.gguf", model.tokenizer(QUERY).input_ids)
    np.testing.assert_allclose(found, model.encode(QUERY), atol=2e-5)

    (tmp_path / "model/2_Dense/model.safetensors").unlink()
    assert "2_Dense" in refusal("convert", tmp_path / "model", "-o", path)


def test_a_length_is_read_with_a_decimal_point_and_refused_if_it_is_no_number(tmp_path):
    _, path = embedder(encoders.EMBEDDERS["bert"], tmp_path, lambda: [m.Pooling(64)])
    settings = tmp_path / "model" / "sentence_bert_config.json"
    settings.write_text('{"max_seq_length": 40.0}')
    assert gguf.GGUFReader(convert(settings.parent)).fields["sentence_transformers.max_seq_length"].contents() == 40
    for wrong in '"40"', "40.5", "-1":
        settings.write_text(f'{{"max_seq_length": {wrong}}}')
        assert "max_seq_length" in refusal("convert", settings.parent, "-o", path)


def test_the_callers_settings_win(tmp_path):
    settings = PROMPTS | {"truncate_dim": 24}
    _, path = embedder(encoders.EMBEDDERS["bert"], tmp_path, lambda: [m.Pooling(64)], **settings)
    model = load(SentenceTransformer, path, prompts={"query": "own: "}, truncate_dim=8)
    assert (model.prompts["query"], model.prompts["a.b"], model.encode(TEXT).shape) == ("own: ", "tell: ", (8,))


@pytest.mark.parametrize("name", ["bert", "xlm-roberta", "modern-bert"])
def test_a_cross_encoder_gives_the_same_scores(name, tmp_path):
    encoders.build(encoders.CLASSIFIERS[name], tmp_path / "base")
    settings = PROMPTS | {"activation_fn": torch.nn.Identity()} if name == "bert" else {}
    model = CrossEncoder(str(tmp_path / "base"), device="cpu", max_length=150, **settings)
    model.save(str(tmp_path / "model"), create_model_card=False)
    found = load(CrossEncoder, convert(tmp_path / "model")).predict(PAIRS)
    np.testing.assert_allclose(found, model.predict(PAIRS), atol=2e-5)


def test_qwen3_reranker_becomes_a_classifier_of_yes_and_no(tmp_path):
    model, tokenizer = encoders.build(encoders.QWEN3_LM, folder := tmp_path / "Qwen3-Reranker-tiny")
    path = convert(folder)
    template = gguf.GGUFReader(path).fields["tokenizer.chat_template.rerank"].contents()
    ids = tokenizer(template.format(query=QUERY, document=TEXT)).input_ids
    with torch.no_grad():
        expected = model(torch.tensor([ids])).logits[0, -1, tokenizer.convert_tokens_to_ids(["yes", "no"])]
    np.testing.assert_allclose(pooled(path, ids), expected, atol=2e-5)
    reranker = load(CrossEncoder, path)
    np.testing.assert_allclose(reranker.predict(PAIRS[:2])[0], expected.softmax(0)[0], atol=2e-5)
    with pytest.raises(Exception, match="takes no prompt"):
        reranker.predict(PAIRS[:1], prompt="find code")


def test_a_language_model_that_reranks_keeps_its_own_template(tmp_path):
    case = encoders.Case("qwen3", encoders.QWEN3 | {"tie_word_embeddings": True}, "qwen", "AutoModelForCausalLM")
    encoders.build(case, tmp_path / "base")
    (tmp_path / "base/chat_template.jinja").write_text(PAIR_TEMPLATE)
    model = CrossEncoder(str(tmp_path / "base"), device="cpu", max_length=200, **PROMPTS)
    model[0].processing_kwargs = {"chat_template": {"add_generation_prompt": True}}
    model.save(str(tmp_path / "model"), create_model_card=False)
    found = load(CrossEncoder, convert(tmp_path / "model")).predict(PAIRS)
    np.testing.assert_allclose(found, model.predict(PAIRS), atol=2e-5)


def test_a_bert_classifier_without_its_pooler_is_refused(tmp_path):
    encoders.build(encoders.CLASSIFIERS["bert"], tmp_path / "model")
    without_pooler = tmp_path / "without.gguf"
    awkward_files.rewrite(convert(tmp_path / "model"), without_pooler, edit=lambda tensors: tensors.pop("cls.weight"))
    assert "drops BERT's pooler" in refusal("logits", without_pooler, "--ids", 1, "--embedding", "-o", tmp_path / "x")


def download(name, folder):
    """The checkpoint's folder, and its conversion."""
    snapshot = huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
    packwise("convert", snapshot, "-o", folder / "model.gguf", "--type", "Q8_0")
    return snapshot, folder / "model.gguf"


def test_the_multilingual_minilm_keeps_its_vectors(tmp_path):
    folder, path = download("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", tmp_path)
    model = SentenceTransformer(folder, device="cpu")
    text = vocabularies.awkward_text(specials=["<s>", "</s>", "<mask>"])
    assert vocabularies.our_ids(path, text) == model.tokenizer(text).input_ids
    with door.enabled():
        loaded = SentenceTransformer(str(path), device="cpu")
    assert loaded.tokenizer(text).input_ids == model.tokenizer(text).input_ids

    texts = [*vocabularies.OTHER_LINES[:2], text]
    expected = model.encode(texts, normalize_embeddings=True)
    in_binary = [logits(path, ids, "--embedding")[0] for ids in model.tokenizer(texts, truncation=True).input_ids]
    for found in (np.array(in_binary), loaded.encode(texts)):
        assert ((found * expected).sum(1) / np.linalg.norm(found, axis=1)).min() > 0.999


def test_a_trained_cross_encoder_ranks_alike(tmp_path):
    folder, path = download("cross-encoder/ms-marco-MiniLM-L6-v2", tmp_path)
    model = CrossEncoder(folder, device="cpu")
    documents = [
        "Berlin is well known for its museums.",
        "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
        "The city of Paris had a population of 2,165,423 people within its limits in 2019.",
        "In 2014, Berlin had 37,368 live births, a record number since 1991.",
        "Preheat the oven, and butter a baking dish.",
    ]
    pairs = [("How many people live in Berlin?", document) for document in documents]
    expected = model.predict(pairs)
    in_binary = [logits(path, model.tokenizer(*pair).input_ids, "--embedding")[0, 0] for pair in pairs]
    for found in (in_binary, load(CrossEncoder, path).predict(pairs)):
        assert np.argsort(found).tolist() == np.argsort(expected).tolist()
        np.testing.assert_allclose(found, expected, atol=0.1)
