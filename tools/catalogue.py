"""Derives the tensors of the catalogue's entries from their settings, and rewrites the file.

    python tools/catalogue.py [NAME...]

An entry with `derive` has no published list of tensors. transformers builds its model on the meta device and names the
tensors as it would save them. The entry's `quantization_config` and the words in `derive` do the rest:

    head        the head is stored although it is tied
    mtp         there is an MTP layer, which transformers leaves out
    shared-kv   Gemma 4 stores the key and value matrices of the layers that share another's
    shards      the table of n-grams is stored in parts, even beside stacked experts
    stacked     a layer's experts are stored as two stacks

The result must have the entry's `parameters`, which is the hub's own count for the real files, unless it is null.
"""

import copy
import json
import math
import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

CATALOGUE = Path(__file__).parent.parent / "crates/models/tests/catalogue.jsonl"

Tensors = dict[str, tuple[str, list[int]]]
Json = dict[str, Any]


def expand(pattern: str) -> list[str]:
    """`a.{0-2,5}.b` stands for four names."""
    found = re.search(r"\{([\d,-]+)\}", pattern)
    if not found:
        return [pattern]
    runs = [[int(end) for end in run.split("-")] for run in found[1].split(",")]
    rests = expand(pattern[found.end() :])
    return [
        f"{pattern[: found.start()]}{n}{rest}" for run in runs for n in range(run[0], run[-1] + 1) for rest in rests
    ]


def contract(names: list[str]) -> list[str]:
    """The reverse, from the last number in a name to the first."""
    for position in reversed(range(max((name.count(".") + 1 for name in names), default=0))):
        groups: dict[str, list[int]] = defaultdict(list)
        for name in names:
            parts = name.split(".")
            if position < len(parts) and (found := re.fullmatch(r"(shard_|)(\d+)", parts[position])):
                groups[".".join([*parts[:position], f"{found[1]}#", *parts[position + 1 :]])].append(int(found[2]))
            else:
                groups[name] = []
        names = [name.replace("#", spell(numbers)) for name, numbers in groups.items()]
    return names


def spell(numbers: list[int]) -> str:
    firsts = sorted(n for n in numbers if n - 1 not in numbers)
    lasts = sorted(n for n in numbers if n + 1 not in numbers)
    runs = ",".join(str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts))
    return runs if len(numbers) == 1 else f"{{{runs}}}"


def saved(settings: Json, words: list[str]) -> Tensors:
    """The tensors before any quantization."""
    settings = {key: value for key, value in copy.deepcopy(settings).items() if not key.startswith("quantization")}
    if "shared-kv" in words:
        sharing = saved(settings, [])
        settings["text_config"] |= {"num_kv_shared_layers": 0}
        return saved(settings, []) | sharing
    config = transformers.AutoConfig.for_model(**settings)
    with torch.device("meta"):
        model = getattr(transformers, settings["architectures"][0])(config)
    state = model.state_dict()
    if model.all_tied_weights_keys and "head" not in words:
        del state["lm_head.weight"]
    stacks = {name: state.pop(name) for name in list(state) if "stacked" in words and ".experts." in name}
    if "stacked" not in words or "shards" in words:
        state = revert_weight_conversion(model, state)
    state |= stacks
    text = settings.get("text_config", settings)
    kind = "F16" if text.get("torch_dtype", text.get("dtype")) == "float16" else "BF16"
    tensors = {name: (kind if it.is_floating_point() else "I64", list(it.shape)) for name, it in state.items()}
    return tensors | (mtp(tensors, text, kind) if "mtp" in words else {})


def layer_tensors(tensors: Tensors, layer: int) -> Tensors:
    """Those of one layer, by the ends of their names."""
    pattern = rf"model\.layers\.{layer}\.(.*)"
    return {found[1]: tensor for name, tensor in tensors.items() if (found := re.search(pattern, name))}


def glm5_next_mtp(tensors: Tensors, text: Json, kind: str) -> Tensors:
    """A copy of the last layer with MLA. It has no hyper-connections, and no embedding or head of its own."""
    width, last = text["hidden_size"], layer_tensors(tensors, text["linear_attn_config"]["full_attn_layers"][-1])
    own = {name: tensor for name, tensor in last.items() if not name.startswith("hc_")}
    own |= {f"{name}.weight": (kind, [width]) for name in ["enorm", "hnorm", "shared_head.norm"]}
    own["eh_proj.weight"] = (kind, [width, 2 * width])
    return {f"model.language_model.layers.{text['num_hidden_layers']}.{name}": it for name, it in own.items()}


def mtp(tensors: Tensors, text: Json, kind: str) -> Tensors:
    """A copy of the last layer, with the norms and the projection around it."""
    width, layers = text["hidden_size"], text["num_hidden_layers"]
    if text["model_type"].startswith("glm5_next"):
        return glm5_next_mtp(tensors, text, kind)
    last = layer_tensors(tensors, layers - 1)
    if text["model_type"].startswith("qwen4_exp"):
        mixer = {name[name.index("hyper_connection_mixer") :]: it for name, it in tensors.items() if "_mixer" in name}
        own = {f"layers.0.{name}": it for name, it in last.items()} | mixer
        own |= {f"fc_{name}.weight": (kind, [width, width]) for name in ["embedding", "hidden"]}
        own["pre_fc_norm_embedding.weight"] = (kind, [width])
        own["pre_fc_norm_hidden.weight"] = (kind, [text["hc_count"] * width])
        return {f"mtp.{name}": tensor for name, tensor in own.items()}
    if text["model_type"].startswith("qwen"):
        norms = {
            f"mtp.{name}.weight": (kind, [width]) for name in ["norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"]
        }
        return (
            {f"mtp.layers.0.{name}": it for name, it in last.items()}
            | norms
            | {"mtp.fc.weight": (kind, [width, 2 * width])}
        )
    last |= {f"{name}.weight": (kind, [width]) for name in ["enorm", "hnorm", "shared_head.norm"]}
    last |= {f"{name}.weight": (kind, [text["vocab_size"], width]) for name in ["embed_tokens", "shared_head.head"]}
    last["eh_proj.weight"] = (kind, [width, 2 * width])
    return {f"model.layers.{layers}.{name}": tensor for name, tensor in last.items()}


def unstacked(tensors: Tensors) -> Tensors:
    """Each expert's three matrices apart, as quantizers store them."""
    result = {}
    for name, (kind, shape) in tensors.items():
        stem, _, stack = name.rpartition(".")
        if not stem.endswith(".experts"):
            result[name] = (kind, shape)
            continue
        parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
        for expert in range(shape[0]):
            result |= {f"{stem}.{expert}.{part}.weight": (kind, [shape[1] // len(parts), shape[2]]) for part in parts}
    return result


def quantized(tensors: Tensors, settings: Json) -> Tensors:
    quantization = settings["quantization_config"]
    method = quantization.get("quant_method", "mlx")
    if method == "mxfp4":
        return {new: it for name, tensor in tensors.items() for new, it in mxfp4(name, *tensor).items()}
    tensors = mlx_names(tensors) if method == "mlx" else unstacked(tensors) if method == "fp8" else tensors
    listed = quantization.get("quantized_layers", {})
    algorithms = {name: how["quant_algo"] for pattern, how in listed.items() for name in expand(pattern)}
    if algorithms:
        heads = {name: tensor for name, tensor in tensors.items() if name.startswith("mtp.")}
        tensors = unstacked({name: tensor for name, tensor in tensors.items() if name not in heads}) | heads

    result: Tensors = {}
    for name, (kind, shape) in tensors.items():
        layer = name.removesuffix(".weight")
        how = algorithms.get(re.sub(r"(?<=\.experts)\..*", "", layer)) if algorithms else method
        if how == "fp8" and ".experts." in name and settings.get("expert_dtype") == "fp4":
            how = "fp4"
        if how and layer != name and len(shape) == 2 and not re.search(UNQUANTIZED.get(how, "$^"), layer):
            result |= {f"{layer}.{end}": it for end, it in packed(how, settings, kind, *shape).items()}
        else:
            result[name] = (kind, shape)
    return result


# The matrices that each method's checkpoints leave as floats.
UNQUANTIZED = {
    "awq": r"embed_tokens|lm_head",
    "mlx": r"vision_tower",
    "fp8": r"embed|head|visual|gate$|in_proj_[ab]$|mtp\.fc|eh_proj|weights_proj|compressor",
}


def packed(method: str, settings: Json, kind: str, rows: int, columns: int) -> Tensors:
    """The tensors of one matrix, by the ends of their names."""
    quantization = settings["quantization_config"]
    groups = columns // quantization.get("group_size", columns)
    match method:
        case "awq":
            scales = (kind, [groups, rows])
            return {"qweight": ("I32", [columns, rows // 8]), "qzeros": ("I32", [groups, rows // 8]), "scales": scales}
        case "mlx":
            codes = ("U32", [rows, columns * quantization["bits"] // 32])
            return {"weight": codes, "scales": (kind, [rows, groups]), "biases": (kind, [rows, groups])}
        case "fp8":
            end, kind = ("scale", "F8_E8M0") if "expert_dtype" in settings else ("weight_scale_inv", "F32")
            return {"weight": ("F8_E4M3", [rows, columns]), end: (kind, [-(-rows // 128), -(-columns // 128)])}
        case "fp4":
            return {"weight": ("I8", [rows, columns // 2]), "scale": ("F8_E8M0", [rows, columns // 32])}
        case "FP8":
            return {"weight": ("F8_E4M3", [rows, columns]), "weight_scale": ("F32", []), "input_scale": ("F32", [])}
        case "W4A16_NVFP4":
            factors: Tensors = {"weight_scale_2": ("F32", []), "input_scale": ("F32", [])}
            return {
                "weight": ("U8", [rows, columns // 2]),
                "weight_scale": ("F8_E4M3", [rows, columns // 16]),
            } | factors
    raise ValueError(f"no rule for {method}")


def mxfp4(name: str, kind: str, shape: list[int]) -> Tensors:
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: (kind, shape)}
    groups = [shape[0], shape[2], shape[1] // 32]
    return {f"{name}_blocks": ("U8", [*groups, 16]), f"{name}_scales": ("U8", groups)}


def mlx_names(tensors: Tensors) -> Tensors:
    """mlx-vlm has prefixes of its own, and keeps a convolution's input channels last."""
    prefixes = {"model.language_model": "language_model.model", "model.visual": "vision_tower"}
    result = {}
    for name, (kind, shape) in tensors.items():
        renamed = [name.replace(old, new) for old, new in prefixes.items() if name.startswith(old)]
        order = [shape[0], *shape[2:], shape[1]] if len(shape) > 2 else shape
        result[renamed[0] if renamed else f"language_model.{name}"] = (kind, order)
    return result


def compact(tensors: Tensors) -> dict[str, list[str]]:
    """`END TYPE SHAPE` for each pattern of names, under its start."""
    by_form, by_start = defaultdict(list), defaultdict(list)
    for name, (kind, shape) in tensors.items():
        by_form[f"{kind} {'x'.join(map(str, shape))}".strip()].append(name)
    for line in sorted(f"{pattern} {form}" for form, names in by_form.items() for pattern in contract(names)):
        cut = line.index("}.") + 2 if "}." in line else 0
        by_start[line[:cut]].append(line[cut:])
    return by_start


def derive(entry: Json) -> dict[str, list[str]]:
    settings = entry["config"]
    plain = saved(settings, entry["derive"])
    tensors = quantized(plain, settings) if "quantization_config" in settings else plain
    # The hub counts weights for some quantized checkpoints, and stored values for others. It leaves out scalars.
    counts = [sum(math.prod(shape) for _, shape in it.values() if shape) for it in [plain, tensors]]
    if entry["parameters"] not in [None, *counts]:
        raise ValueError(f"{entry['name']} has {entry['parameters']} parameters, not one of {counts}")
    return compact(tensors)


def main() -> None:
    entries = [json.loads(line) for line in CATALOGUE.read_text().splitlines()]
    for entry in entries:
        if "derive" in entry and entry["name"] in (sys.argv[1:] or [entry["name"]]):
            entry["tensors"] = derive(entry)
    CATALOGUE.write_text("".join(json.dumps(entry, separators=(",", ":")) + "\n" for entry in entries))


if __name__ == "__main__":
    main()
