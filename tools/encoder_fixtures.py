"""Remakes tests/fixtures/encoders: tiny models with random weights, and what sentence-transformers makes of them.

Usage: python tools/encoder_fixtures.py

It also notes the results of two published models, which the `real_model` test compares with.
"""

import json
import shutil
import string
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from chat_fixtures import write_json
from sentence_transformers import CrossEncoder, SentenceTransformer
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

FIXTURES = Path(__file__).resolve().parent.parent / "tests/fixtures/encoders"
CONTEXT = 150
QUERY = "How do bees make honey?"
TEXTS = [
    "Bees turn the nectar of flowers into honey.",
    "x",
    "",
    "Él café, 蜂蜜 and  a\ttab.",
    "The harbour froze in January, and the ferry stayed in port. " * 50,
    "A hive may hold fifty thousand bees in summer, most of which are workers.",
    "data:" + "q" * 20_000 + " The report on bees.",
]
SPECIALS = ["<s>", "<pad>", "</s>", "<unk>"]
WORDS = [*SPECIALS, *string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase), *".,?:"]
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "max_position_embeddings": CONTEXT + 2,
    "pad_token_id": 1,
}
MLP = {"intermediate_size": 40}
BERT = processors.BertProcessing(("</s>", 2), ("<s>", 0))
ROBERTA = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
ENDED = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 2)])

Json = dict[str, Any]

TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}go:{% endif %}"
FORWARD = {"method": "forward", "method_output_name": "last_hidden_state"}
TEMPLATED = {
    "modality_config": {"text": FORWARD, "message": {**FORWARD, "format": "flat"}},
    "module_output_name": "token_embeddings",
    "processing_kwargs": {"chat_template": {"add_generation_prompt": True}},
}
# Each is a model with more keys in some of its files.
VARIANTS: dict[str, tuple[str, dict[str, Json]]] = {
    "templated": (
        "qwen3",
        {"tokenizer_config.json": {"chat_template": TEMPLATE}, "sentence_bert_config.json": TEMPLATED},
    ),
    "narrow": (
        "bert",
        {
            "config_sentence_transformers.json": {"truncate_dim": 20},
            "sentence_bert_config.json": {"processing_kwargs": {"text": {"max_length": 30}}},
            "tokenizer_config.json": {"truncation_side": "left"},
        },
    ),
    "cased": (
        "mpnet",
        {
            "tokenizer_config.json": {
                "tokenizer_class": "MPNetTokenizer",
                "do_lower_case": False,
                "unk_token": "<unk>",
                "mask_token": "<unk>",
            }
        },
    ),
}


def word_piece(processor: processors.PostProcessor) -> Tokenizer:
    tokenizer = Tokenizer(models.WordPiece({word: index for index, word in enumerate(WORDS)}, unk_token="<unk>"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processor
    tokenizer.add_special_tokens(SPECIALS)
    return tokenizer


def save(name: str, kind: str, config: Json, processor: processors.PostProcessor) -> Path:
    folder, family = FIXTURES / name, getattr(transformers, kind)
    model = family(family.config_class(**SIZES, **config))
    with torch.no_grad():
        for key, tensor in model.named_parameters():
            is_scale = "norm.weight" in key.lower()
            tensor.copy_((torch.randn_like(tensor) * 0.3 + is_scale).half())
    model.half().save_pretrained(folder)
    word_piece(processor).save(str(folder / "tokenizer.json"), pretty=False)
    names = ["input_ids", "attention_mask", *(["token_type_ids"] if kind.startswith("Bert") else [])]
    settings = {"pad_token": "<pad>", "model_max_length": CONTEXT, "model_input_names": names}
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **settings})
    return folder


def add_modules(folder: Path, pooling: Json, *, normalize: bool) -> Path:
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")][: 2 + normalize]
    listed = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate(modules)
    ]
    write_json(folder / "modules.json", listed)
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": 16, **pooling})
    return folder


def embeddings(model: Path | str) -> list[list[float]]:
    loaded = SentenceTransformer(str(model), device="cpu", model_kwargs={"dtype": torch.float32})
    return [[round(float(value), 5) for value in vector] for vector in loaded.encode(TEXTS)]


def scores(model: Path | str) -> list[float]:
    loaded = CrossEncoder(str(model), device="cpu", model_kwargs={"dtype": torch.float32})
    return [round(float(score), 5) for score in loaded.predict([(QUERY, text) for text in TEXTS])]


def variant(base: str, changes: dict[str, Json]) -> Json:
    with tempfile.TemporaryDirectory() as parent:
        folder = shutil.copytree(FIXTURES / base, Path(parent) / base)
        for name, keys in changes.items():
            path = folder / name
            write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | keys)
        return {"base": base, "changes": changes, "embeddings": embeddings(folder)}


def main() -> None:
    torch.manual_seed(0)
    shutil.rmtree(FIXTURES, ignore_errors=True)
    every_mode = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    decoder = {**MLP, "head_dim": 32, "num_key_value_heads": 1, "tie_word_embeddings": False}
    qwen3 = add_modules(save("qwen3", "Qwen3Model", decoder, ENDED), {"pooling_mode_lasttoken": True}, normalize=True)
    prompts = {"prompts": {"query": "find: ", "document": "text: "}, "default_prompt_name": "document"}
    write_json(qwen3 / "config_sentence_transformers.json", prompts)
    mpnet = add_modules(save("mpnet", "MPNetModel", MLP, ROBERTA), {"pooling_mode_mean_tokens": True}, normalize=True)
    write_json(mpnet / "sentence_bert_config.json", {"max_seq_length": CONTEXT - 9})
    embedders = [
        add_modules(save("bert", "BertModel", MLP, BERT), {"pooling_mode": every_mode}, normalize=False),
        save("distilbert", "DistilBertForMaskedLM", {"hidden_dim": 40, "activation": "relu"}, BERT),
        mpnet,
        qwen3,
    ]
    roberta = {**MLP, "num_labels": 1, "type_vocab_size": 1, "hidden_act": "gelu_new"}
    rerankers = [
        save("bert-reranker", "BertForSequenceClassification", {**MLP, "num_labels": 1}, BERT),
        save("roberta-reranker", "XLMRobertaForSequenceClassification", roberta, ROBERTA),
    ]
    minilm, marco = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
    expected = {
        "query": QUERY,
        "texts": TEXTS,
        "embeddings": {folder.name: embeddings(folder) for folder in embedders} | {minilm: embeddings(minilm)},
        "variants": {name: variant(*parts) for name, parts in VARIANTS.items()},
        "scores": {folder.name: scores(folder) for folder in rerankers} | {marco: scores(marco)},
    }
    write_json(FIXTURES / "expected.json", expected)


if __name__ == "__main__":
    main()
