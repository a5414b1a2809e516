"""Writes a checkpoint whose weights recite a script, so that an agent's task can be played without a capable model.

The template opens the assistant's turn `n` with a cue token of its own. The one layer adds nothing, so each token
decides the next: a cue leads to its turn's first piece, each piece to the next, and the last to the end of the turn.
Pieces are added tokens, so a reply that the client replays unchanged is tokenized as it was generated.
"""

import json
import struct
from itertools import pairwise
from pathlib import Path

HIDDEN = 64
CONTEXT = 65536
END = "<|im_end|>"
TEMPLATE = """\
{% set state = namespace(turn=0) %}
{% if tools %}
<|im_start|>system
{% for tool in tools %}
{{ tool | tojson }}
{% endfor %}
Call a tool as <tool_call>
{"name": NAME, "arguments": OBJECT}
</tool_call><|im_end|>
{% endif %}
{% for message in messages %}
<|im_start|>{{ message.role }}
{% if message.role == "assistant" %}
{{ "<|turn_" ~ state.turn ~ "|>" -}}
{% set state.turn = state.turn + 1 %}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{% endif %}
{{ message.content or "" -}}
{% for call in message.tool_calls or [] %}
<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}
<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{{ "<|turn_" ~ state.turn ~ "|>" -}}
{% endif %}
"""


def think(thought: str) -> list[str]:
    return [f"<think>{thought}</think>"]


def call(name: str, **arguments: object) -> list[str]:
    """A tool call, cut inside its arguments."""
    text = json.dumps(arguments, ensure_ascii=False)
    cut = len(text) // 2
    return [f'<tool_call>\n{{"name": "{name}", "arguments": {text[:cut]}', f"{text[cut:]}}}\n</tool_call>"]


def write(folder: Path, base_tokenizer: Path, turns: list[list[str]]) -> Path:
    """`turns[n]` holds the pieces of the assistant's turn `n`. No piece may appear twice."""
    tokenizer = json.loads(base_tokenizer.read_text())
    ids: dict[str, int] = dict(tokenizer["model"]["vocab"])
    steps: list[tuple[str, str]] = []
    for number, pieces in enumerate(turns):
        cue = f"<|turn_{number}|>"
        for text in [cue, *pieces]:
            assert text not in ids, f"{text!r} is a token already"
            ids[text] = len(ids)
            flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
            tokenizer["added_tokens"].append({"id": ids[text], "content": text, "special": text == cue, **flags})
        steps += pairwise([cue, *pieces, END])

    # Step `i` owns dimension `i`. The margin of 80 in the logits holds at any usual temperature.
    embedding, head = bytearray(4 * HIDDEN * len(ids)), bytearray(4 * HIDDEN * len(ids))
    assert len(steps) <= HIDDEN
    for dimension, (token, following) in enumerate(steps):
        struct.pack_into("<f", embedding, 4 * (ids[token] * HIDDEN + dimension), 1)
        struct.pack_into("<f", head, 4 * (ids[following] * HIDDEN + dimension), 10)
    tensors = {"model.embed_tokens": embedding, "lm_head": head}
    for name in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]:
        tensors[f"model.{name}"] = bytearray(struct.pack("<f", 1) * HIDDEN)
    for name in [f"self_attn.{part}" for part in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]:
        tensors[f"model.layers.0.{name}_proj"] = bytearray(4 * HIDDEN * HIDDEN)

    config = {
        "model_type": "llama",
        "vocab_size": len(ids),
        "hidden_size": HIDDEN,
        "intermediate_size": HIDDEN,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "max_position_embeddings": CONTEXT,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "eos_token_id": ids[END],
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "model.safetensors").write_bytes(safetensors(tensors))
    return folder


def safetensors(tensors: dict[str, bytearray]) -> bytes:
    """Each tensor is f32 rows of `HIDDEN` values, and one row is a vector."""
    header, start = {}, 0
    for name, data in tensors.items():
        rows = len(data) // (4 * HIDDEN)
        shape = [HIDDEN] if rows == 1 else [rows, HIDDEN]
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": [start, start + len(data)]}
        start += len(data)
    encoded = json.dumps(header).encode()
    return b"".join([struct.pack("<Q", len(encoded)), encoded, *tensors.values()])
