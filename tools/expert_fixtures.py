#!/usr/bin/env python3
"""Remakes crates/models/tests/fixtures/experts: made-up checkpoints of Gemma 4 and the families with experts, in each
format, and what transformers computes from them.

Usage: expert_fixtures.py LLAMA_CPP_SOURCE [FAMILY...]

The GGUF forms come from llama.cpp's own converter and the MLX forms from mlx_lm.convert. packed.py writes the forms
whose own writers need a GPU or are not published.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import family_fixtures as dense
import mlx_lm
import packed
import reference
import torch
from family_fixtures import COMMON, TOKENS, YARN, Config
from transformers import AutoModelForCausalLM, Mxfp4Config

# The converter's methods that want a family's real tokenizer.
OWN_VOCABULARIES = [
    "base.TextModel._set_vocab_glm",
    "gemma.Gemma4Model.set_vocab",
    "muse_glimmer.MuseGlimmerModel.set_vocab",
    "nemotron.NemotronHModel.set_vocab",
]

EXPERTS: Config = {"head_dim": 8, "intermediate_size": 32, "moe_intermediate_size": 32, "num_experts_per_tok": 2}
QWEN3_MOE: Config = EXPERTS | {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_experts": 5,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}
QWEN3_5_MOE: Config = (EXPERTS | dense.QWEN3_5) | {
    "model_type": "qwen3_5_moe_text",
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "num_experts": 3,
    "shared_expert_intermediate_size": 64,
    "linear_value_head_dim": 8,
    "rope_parameters": dense.MULTIMODAL["qwen3_5"][0]["rope_parameters"],
}
FLINT: Config = EXPERTS | {
    "model_type": "flint",
    "architectures": ["FlintForCausalLM"],
    "num_hidden_layers": 3,
    "num_experts": 4,
    "shared_expert_intermediate_size": 64,
    "mlp_only_layers": [0],
    "sliding_window": 13,
    "layer_types": ["full_attention", "sliding_attention", "full_attention"],
    "no_rope_layer_indices": [0, 2],
    "router_score_function": "sigmoid",
}
GPT_OSS: Config = {
    "model_type": "gpt_oss",
    "architectures": ["GptOssForCausalLM"],
    "head_dim": 8,
    "num_local_experts": 3,
    "num_experts_per_tok": 2,
    "sliding_window": 12,
    "rope_scaling": YARN | {"truncate": False, "beta_fast": 8.0, "beta_slow": 1.0},
}
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA4: Config = {
    "model_type": "gemma4_text",
    "architectures": ["Gemma4ForCausalLM"],
    "intermediate_size": 32,
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 12,
    "final_logit_softcapping": 3.0,
    "tie_word_embeddings": True,
    "vocab_size_per_layer_input": dense.VOCABULARY,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 50.0},
        FULL: {"rope_type": "proportional", "rope_theta": 500.0, "partial_rotary_factor": 0.5},
    },
}
# In the manner of the small models, and of the one with experts.
GEMMA4_DENSE: Config = GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 8,
}
GEMMA4_EXPERTS: Config = GEMMA4 | {
    "layer_types": [SLIDING, FULL],
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}


def build(config: Config) -> Any:
    """With random weights that bf16 holds exactly."""
    torch.manual_seed(1)
    model = reference.build(dense.parse(config))
    dense.randomize(model, offset_norms=config["model_type"].startswith(reference.OFFSET_NORMS))
    for name, tensor in model.state_dict().items():
        if name.endswith("layer_scalar"):
            tensor.uniform_(0.4, 1.3)
        elif name.endswith("router.scale"):
            tensor.mul_(6)
        elif name.endswith(("q_norm.weight", "k_norm.weight")) and "gemma" in config["model_type"]:
            tensor.mul_(0.6)
        elif name.endswith("gate_up_proj") and config["model_type"] == "gpt_oss":
            # Large enough for the clamps.
            tensor.mul_(6)
        elif name.endswith("down_proj") and config["model_type"] == "gpt_oss":
            tensor.mul_(0.05)
        if tensor.is_floating_point():
            tensor.copy_(tensor.to(torch.bfloat16))
    return model


def with_corrections(model: Any) -> Any:
    """Those of routers are buffers, which `build` leaves at zero."""
    for name, tensor in model.named_buffers():
        if name.endswith(("correction_bias", "mlp.expert_bias", "feed_forward.expert_bias")):
            tensor.normal_(0, 0.2)
    return model


class Maker:
    """Writes the fixtures of one family, and lists their cases."""

    def __init__(self, llama_cpp: Path, scratch: Path, group: str) -> None:
        self.llama_cpp, self.scratch, self.group, self.root = llama_cpp, scratch, group, dense.FIXTURES / group
        self.cases: list[Config] = []

    def add(self, name: str, model: Any, folder: str | None = None, config: Config | None = None) -> None:
        case = {"name": name, "folder": f"{self.group}/{folder or name}", "config": config}
        self.cases.append(case | {"logprobs": reference.logprobs(model, TOKENS), "tokens": TOKENS})

    def fresh(self, name: str) -> Path:
        shutil.rmtree(self.root / name, ignore_errors=True)
        return self.root / name

    def save(self, name: str, config: Config, **options: Any) -> Any:
        with_corrections(build(config)).to(torch.bfloat16).save_pretrained(self.fresh(name), **options)
        (self.root / name / "generation_config.json").unlink()
        model = reference.load(self.root / name)
        self.add(name, model)
        return model

    def stage(self, name: str, changes: Config | None = None) -> Path:
        config = json.loads((self.root / name / "config.json").read_text()) | (changes or {})
        return dense.stage(f"{self.group}/{name}", config, Path(tempfile.mkdtemp(dir=self.scratch)) / name)

    def vary(self, name: str, label: str, changes: Config) -> None:
        folder = self.stage(name, changes)
        self.add(f"{name}-{label}", reference.load(folder), name, json.loads((folder / "config.json").read_text()))

    def gguf(self, name: str, model: Any, *options: str, changes: Config | None = None) -> None:
        with contextlib.ExitStack() as stack:
            for method in OWN_VOCABULARIES:
                stack.enter_context(mock.patch(f"conversion.{method}", lambda model: model._set_vocab_sentencepiece()))
            out = self.fresh(f"{name}-gguf")
            dense.convert_to_gguf(self.llama_cpp, self.stage(name, changes), out, ["--outtype", "bf16", *options])
        self.add(f"{name}-gguf", model)

    def mlx(self, name: str, changes: Config | None = None, label: str = "mlx", **options: Any) -> None:
        def choose(path: str, *_: Any) -> bool | Config:
            is_router = path.endswith((".gate", "router", "router.proj", "router.layer", "expert_gate"))
            return {"bits": 8, "group_size": 32} if is_router else True

        out = self.fresh(f"{name}-{label}")
        options = options or {"q_bits": 4, "q_group_size": 32}
        mlx_lm.convert(str(self.stage(name, changes)), str(out), quantize=True, quant_predicate=choose, **options)
        for path in out.iterdir():
            if path.name not in ("config.json", "model.safetensors"):
                path.unlink()
        self.add(out.name, reference.load_mlx(out))


def qwen3_moe(maker: Maker) -> None:
    model = maker.save("qwen3_moe", COMMON | QWEN3_MOE)
    maker.vary("qwen3_moe", "unnormalized", {"norm_topk_prob": False, "num_experts_per_tok": 3})
    maker.vary("qwen3_moe", "window", {"use_sliding_window": True, "sliding_window": 12})
    maker.gguf("qwen3_moe", model)
    # MLX goes by the keys of transformers 4.
    maker.mlx("qwen3_moe", COMMON | QWEN3_MOE)
    maker.mlx("qwen3_moe", COMMON | QWEN3_MOE, "nvfp4-mlx", q_mode="nvfp4")
    odd = {"hidden_size": 20, "moe_intermediate_size": 7, "num_experts": 9, "decoder_sparse_step": 2}
    maker.save("qwen3_moe-fused", COMMON | QWEN3_MOE | odd, save_original_format=False)

    model = build(COMMON | QWEN3_MOE | {"num_hidden_layers": 1, "hidden_size": 64, "moe_intermediate_size": 64})
    model = packed.modelopt(model, maker.fresh("qwen3_moe-modelopt"), maker.scratch / "unpacked")
    maker.add("qwen3_moe-modelopt", model)
    maker.gguf("qwen3_moe-modelopt", model)


def qwen3_5_moe(maker: Maker) -> None:
    text = {key: value for key, value in (COMMON | QWEN3_5_MOE).items() if key != "intermediate_size"}
    maker.save("qwen3_5_moe_text", text | {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 12})
    del text["architectures"]
    outer = dense.MULTIMODAL["qwen3_5"][1] | {"architectures": ["Qwen3_5MoeForConditionalGeneration"]}
    model = maker.save(
        "qwen3_5_moe", outer | {"model_type": "qwen3_5_moe", "text_config": text}, save_original_format=False
    )
    maker.gguf("qwen3_5_moe", model, "--fuse-gate-up-exps", "--no-mtp")
    saved = json.loads((maker.root / "qwen3_5_moe/config.json").read_text())["text_config"]
    maker.mlx("qwen3_5_moe", {"text_config": saved | {"full_attention_interval": 2}})


def flint(maker: Maker) -> None:
    model = maker.save("flint", COMMON | FLINT)
    maker.vary("flint", "unnormalized", {"norm_topk_prob": False})
    maker.gguf("flint", model)
    packed.flint(maker.root / "flint", maker.fresh("flint-mlx"))
    maker.add("flint-mlx", reference.load_mlx(maker.root / "flint-mlx"))


def gpt_oss(maker: Maker) -> None:
    maker.save("gpt_oss", COMMON | GPT_OSS)
    maker.vary("gpt_oss", "limit", {"swiglu_limit": 3.0, "swiglu_alpha": 1.1, "layer_types": [FULL, SLIDING]})
    folder = maker.fresh("gpt_oss-mxfp4")
    packed.gpt_oss(maker.root / "gpt_oss", folder)
    unpack = Mxfp4Config(dequantize=True)
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=unpack, **reference.PLAIN).float()
    maker.add(folder.name, model)
    maker.gguf(folder.name, model)
    rope = {"rope_theta": COMMON["rope_theta"], "rope_scaling": GPT_OSS["rope_scaling"]}
    maker.mlx(folder.name, rope, q_bits=8, q_group_size=32)


def gemma4(maker: Maker) -> None:
    common = {key: value for key, value in COMMON.items() if key != "rope_theta"}
    model = maker.save("gemma4_text", common | GEMMA4_DENSE)
    maker.add("gemma4_text-published", model, "gemma4_text", common | GEMMA4_DENSE)
    maker.gguf("gemma4_text", model)
    maker.mlx("gemma4_text", common | GEMMA4_DENSE)

    text = {key: value for key, value in (common | GEMMA4_EXPERTS).items() if key != "architectures"}
    vision = {"hidden_size": 8, "intermediate_size": 4, "num_hidden_layers": 1, "head_dim": 8, "patch_size": 2}
    vision |= {"num_attention_heads": 1, "num_key_value_heads": 1, "position_embedding_size": 4}
    outer = {"model_type": "gemma4", "architectures": ["Gemma4ForConditionalGeneration"], "vision_config": vision}
    model = maker.save("gemma4", outer | {"text_config": text | {"use_bidirectional_attention": "vision"}})
    maker.gguf("gemma4", model)
    maker.mlx("gemma4", {"text_config": text, "vocab_size": dense.VOCABULARY})


FAMILIES: list[Callable[[Maker], None]] = [qwen3_moe, qwen3_5_moe, flint, gpt_oss, gemma4]


def main(llama_cpp: Path, names: list[str], families: list[Callable[[Maker], None]], group: str = "experts") -> None:
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    (dense.FIXTURES / group).mkdir(exist_ok=True)
    for family in families:
        if not names or family.__name__ in names:
            with tempfile.TemporaryDirectory() as scratch:
                maker = Maker(llama_cpp, Path(scratch), group)
                family(maker)
            dense.write_lines(f"{group}/{family.__name__}.jsonl", maker.cases)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2:], FAMILIES)
