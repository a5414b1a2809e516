#!/usr/bin/env python3
"""Remakes the dense families' part of crates/models/tests/fixtures: made-up checkpoints in each format, and what
transformers computes from them.

Usage: family_fixtures.py LLAMA_CPP_SOURCE SMOLLM2_135M_FOLDER

The GGUF forms come from llama.cpp's own converter, and the MLX forms from mlx_lm.convert.
"""

import io
import json
import runpy
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import mlx_lm
import reference
import safetensors.torch
import sentencepiece
import torch
from transformers import AutoConfig, AutoTokenizer
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

Config = dict[str, Any]

FIXTURES = Path(__file__).parent.parent / "crates/models/tests/fixtures"
VOCABULARY = 80
# Longer than every window and original context below, and than a page.
TOKENS = torch.randint(VOCABULARY, (100,), generator=torch.Generator().manual_seed(0)).tolist()

COMMON: Config = {
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rope_theta": 500.0,
    "rms_norm_eps": 0.01,
    "tie_word_embeddings": False,
}
GEMMA3: Config = {
    "architectures": ["Gemma3ForCausalLM"],
    "intermediate_size": 32,
    "head_dim": 8,
    "sliding_window": 20,
    "rope_local_base_freq": 50.0,
    "tie_word_embeddings": True,
}
QWEN3_5: Config = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "intermediate_size": 32,
    "head_dim": 16,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 8,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 16,
}
FAMILIES: dict[str, tuple[torch.dtype, Config]] = {
    "llama": (
        torch.bfloat16,
        {"hidden_size": 64, "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "mistral": (torch.float16, {"head_dim": 16, "sliding_window": 20}),
    "qwen2": (torch.float32, {"num_attention_heads": 2, "num_key_value_heads": 1}),
    "qwen3": (torch.bfloat16, {"head_dim": 24}),
    "gemma3_text": (torch.bfloat16, GEMMA3 | {"num_hidden_layers": 6, "query_pre_attn_scalar": 8}),
    "qwen3_5_text": (torch.bfloat16, QWEN3_5 | {"attention_bias": True, "linear_conv_kernel_dim": 3}),
}
# Checkpoints that also read images: the family and changes of the text model, and the rest of the config.
MULTIMODAL: dict[str, tuple[Config, Config]] = {
    "gemma3": (
        {"num_hidden_layers": 2, "sliding_window_pattern": 2, "query_pre_attn_scalar": 13},
        {
            "architectures": ["Gemma3ForConditionalGeneration"],
            "vocab_size": VOCABULARY,
            "mm_tokens_per_image": 1,
            "vision_config": {
                "hidden_size": 4,
                "intermediate_size": 4,
                "num_hidden_layers": 1,
                "num_attention_heads": 1,
                "image_size": 2,
                "patch_size": 2,
            },
        },
    ),
    "qwen3_5": (
        {
            "num_hidden_layers": 3,
            "attention_bias": False,
            "linear_conv_kernel_dim": 4,
            "linear_num_value_heads": 6,
            "mtp_num_hidden_layers": 1,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 500.0,
                "partial_rotary_factor": 0.5,
                "mrope_section": [2, 1, 1],
                "mrope_interleaved": True,
            },
        },
        {
            "architectures": ["Qwen3_5ForConditionalGeneration"],
            "vision_config": {
                "depth": 1,
                "hidden_size": 4,
                "intermediate_size": 4,
                "num_heads": 1,
                "out_hidden_size": 32,
                "patch_size": 2,
                "num_position_embeddings": 4,
            },
        },
    ),
}

LINEAR: Config = {"type": "linear", "factor": 3.0}
LLAMA3: Config = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN: Config = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
TUNED_YARN: Config = YARN | {"beta_fast": 4.0, "beta_slow": 0.5, "attention_factor": 1.3, "truncate": False}
QWEN_WINDOW: Config = {"use_sliding_window": True, "sliding_window": 12}

# Changes to a family's config, which are written as transformers 4 would. Its weights stay the same.
VARIANTS: dict[str, Config] = {
    "llama-linear": {"rope_scaling": LINEAR},
    "llama-llama3": {"rope_scaling": LLAMA3},
    "llama-yarn": {"rope_scaling": TUNED_YARN},
    "mistral-full": {"sliding_window": None},
    "mistral-alternating": {"layer_types": ["full_attention", "sliding_attention"]},
    "qwen2-yarn": {"rope_scaling": TUNED_YARN},
    "qwen2-window": QWEN_WINDOW | {"max_window_layers": 1},
    "qwen2-unused_window": QWEN_WINDOW | {"use_sliding_window": False, "max_window_layers": 0},
    "qwen3-linear": {"rope_scaling": LINEAR},
    "qwen3-yarn": {"rope_scaling": YARN},
    "qwen3-window": QWEN_WINDOW | {"layer_types": ["sliding_attention", "full_attention"]},
    "gemma3_text-linear": {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma3_text-alternating": {"sliding_window_pattern": 2, "query_pre_attn_scalar": 20},
    "qwen3_5_text-yarn": {"rope_scaling": YARN, "partial_rotary_factor": 0.75},
}
# The converter's options for the variants that also become GGUF files.
GGUF_FORMS = {
    "llama-llama3": ["--outtype", "bf16"],
    "mistral-full": ["--outtype", "q8_0"],
    "qwen2-yarn": ["--outtype", "f16"],
    "qwen3-linear": ["--outtype", "bf16", "--split-max-tensors", "10"],
    "gemma3_text-linear": ["--outtype", "bf16"],
}
# The rotations of real models, at their real sizes.
ROPES: list[Config] = [
    {"rope_theta": 1e6},
    {"rope_theta": 1e5, "rope_scaling": LINEAR},
    {"rope_theta": 5e5, "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 8192}},
    {"rope_theta": 1e6, "rope_scaling": YARN | {"original_max_position_embeddings": 32768}},
    {"rope_theta": 1e4, "rope_scaling": {"type": "yarn", "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 0.7}},
]


def base_config(family: str) -> Config:
    return {"model_type": family, "architectures": [f"{family.title()}ForCausalLM"]} | COMMON | FAMILIES[family][1]


def parse(config: Config) -> Any:
    # Through JSON, because transformers changes the dictionaries that it is given.
    return AutoConfig.for_model(**json.loads(json.dumps(config)))


def randomize(model: Any, offset_norms: bool) -> None:
    """Every weight, norm and bias is random, and large enough to matter."""
    for name, tensor in model.named_parameters():
        if name.endswith("bias"):
            tensor.data.normal_(0, 0.3)
        elif name.endswith("A_log"):
            tensor.data.normal_(-2, 1)
        elif tensor.ndim == 1:
            tensor.data.normal_(0 if offset_norms and reference.is_offset_norm(name) else 1, 0.3)
        else:
            tensor.data.normal_(0, (2 if "embed" in name or "lm_head" in name else 1.1) / tensor.shape[-1] ** 0.5)


def save_family(family: str) -> None:
    torch.manual_seed(1)
    model = reference.build(parse(base_config(family)))
    randomize(model, offset_norms=family.endswith("_text"))
    model.to(FAMILIES[family][0]).save_pretrained(
        FIXTURES / family, max_shard_size="30KB" if family == "mistral" else "1GB"
    )


def save_multimodal(family: str) -> None:
    changes, outer = MULTIMODAL[family]
    text = base_config(f"{family}_text") | changes
    del text["architectures"]
    torch.manual_seed(1)
    model = reference.build(parse({"model_type": family, "text_config": text} | outer))
    randomize(model, offset_norms=True)
    if family == "gemma3":
        magnify(model)
    model.to(torch.bfloat16).save_pretrained(FIXTURES / family)
    if family == "qwen3_5":
        add_mtp_head(FIXTURES / family / "model.safetensors")


def magnify(model: Any) -> None:
    """As in real Gemmas, the residual and the inner rows of the MLP pass the range of f16."""
    peaks: list[float] = []
    for layer in model.model.language_model.layers:
        for norm, factor in [("post_attention", 1e5), ("pre_feedforward", 1e3), ("post_feedforward", 1e5)]:
            getattr(layer, f"{norm}_layernorm").weight.data.add_(1).mul_(factor)
        for module in (layer.pre_feedforward_layernorm, layer.mlp.down_proj):
            module.register_forward_pre_hook(lambda _, inputs: peaks.append(inputs[0].abs().max().item()))
    reference.logprobs(model, TOKENS)
    assert min(peaks) > 65_504


def add_mtp_head(path: Path) -> None:
    """Published Qwen3.5 checkpoints have one, which transformers does not save."""
    tensors = safetensors.torch.load_file(path)
    layer = "model.language_model.layers.1."
    head = {f"layers.0.{name.removeprefix(layer)}": tensor for name, tensor in tensors.items() if layer in name}
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        head[f"{norm}.weight"] = tensors["model.language_model.norm.weight"]
    head["fc.weight"] = tensors["lm_head.weight"][:64].T
    tensors |= {f"mtp.{name}": tensor.contiguous().clone() for name, tensor in head.items()}
    safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})


def add_tokenizer(folder: Path) -> None:
    """The converters want one, although the tests give token ids."""
    model = io.BytesIO()
    lines = iter(reference.PASSAGE.splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, vocab_size=VOCABULARY, model_type="bpe", minloglevel=2
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))


def stage(family: str, config: Config, folder: Path) -> Path:
    shutil.copytree(FIXTURES / family, folder)
    (folder / "config.json").write_text(json.dumps(config))
    add_tokenizer(folder)
    return folder


def convert_to_gguf(llama_cpp: Path, source: Path, out: Path, options: list[str]) -> None:
    out.mkdir()
    converter = str(llama_cpp / "convert_hf_to_gguf.py")
    sys.argv = [converter, str(source), "--outfile", str(out / "model.gguf"), *options]
    # Some families insist on a byte-level tokenizer that the converter knows by its hash.
    with mock.patch("conversion.base.TextModel._set_vocab_gpt2", lambda model: model._set_vocab_sentencepiece()):
        runpy.run_path(converter, run_name="__main__")


def convert_to_mlx(source: Path, out: Path) -> None:
    """At 4 bits, with one kind of tensor at 6 and one left as it is."""

    def choose(name: str, *_: Any) -> bool | Config:
        return {"bits": 6, "group_size": 32} if name.endswith("down_proj") else not name.endswith("v_proj")

    mlx_lm.convert(str(source), str(out), quantize=True, q_bits=4, q_group_size=32, quant_predicate=choose)
    for path in out.iterdir():
        if path.name not in ("config.json", "model.safetensors"):
            path.unlink()


def make_cases(llama_cpp: Path, scratch: Path) -> list[Config]:
    cases: list[Config] = []

    def add(name: str, folder: str, model: Any, config: Config | None = None) -> None:
        cases.append({"name": name, "folder": folder, "config": config, "logprobs": reference.logprobs(model, TOKENS)})

    for family in FAMILIES:
        save_family(family)
        add(family, family, reference.load(FIXTURES / family))
    for name, changes in VARIANTS.items():
        family = name.split("-")[0]
        config = base_config(family) | changes
        folder = stage(family, config, scratch / name)
        model = reference.load(folder)
        add(name, family, model, config)
        add(f"{name}-v5", family, model, json.loads(model.config.to_json_string()))
        if name in GGUF_FORMS:
            convert_to_gguf(llama_cpp, folder, FIXTURES / f"{name}-gguf", GGUF_FORMS[name])
            add(f"{name}-gguf", f"{name}-gguf", model)
    configs = {family: base_config(family) for family in ("llama", "qwen2", "qwen3")}
    for family in MULTIMODAL:
        save_multimodal(family)
        add(family, family, reference.load(FIXTURES / family))
        configs[family] = json.loads((FIXTURES / family / "config.json").read_text())
        # MLX goes by these, which published configs have beside `layer_types`.
        configs[family]["text_config"] |= {"full_attention_interval": 2, "sliding_window_pattern": 2}
    folder = stage("qwen3_5", configs["qwen3_5"], scratch / "qwen3_5")
    convert_to_gguf(llama_cpp, folder, FIXTURES / "qwen3_5-gguf", ["--outtype", "bf16"])
    add("qwen3_5-gguf", "qwen3_5-gguf", reference.load(folder))
    for family, config in configs.items():
        name = f"{family}-mlx"
        convert_to_mlx(stage(family, config, scratch / name), FIXTURES / name)
        add(name, name, reference.load_mlx(FIXTURES / name))
    return cases


def rope_case(changes: Config) -> Config:
    config = base_config("llama") | {"head_dim": 128, "max_position_embeddings": 131072} | changes
    rotary = LlamaRotaryEmbedding(parse(config))
    return {"config": config, "frequencies": rotary.inv_freq.tolist(), "magnitude": rotary.attention_scaling}


def write_lines(name: str, records: list[Config]) -> None:
    (FIXTURES / name).write_text("".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records))


def main(llama_cpp: Path, smollm: Path) -> None:
    sys.path.insert(0, str(llama_cpp))
    names = (*FAMILIES, *MULTIMODAL)
    for folder in [path for path in FIXTURES.iterdir() if path.is_dir() and path.name.split("-")[0] in names]:
        shutil.rmtree(folder)
    with tempfile.TemporaryDirectory() as scratch:
        write_lines("cases.jsonl", [case | {"tokens": TOKENS} for case in make_cases(llama_cpp, Path(scratch))])
    write_lines("ropes.jsonl", [rope_case(changes) for changes in ROPES])
    tokens = AutoTokenizer.from_pretrained(smollm).encode(reference.PASSAGE)
    write_lines(
        "smollm2-135m.jsonl", [{"tokens": tokens, "logprobs": reference.logprobs(reference.load(smollm), tokens)}]
    )


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]))
