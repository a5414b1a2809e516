//! Writes tiny Llama checkpoints: one with random weights, and ones whose weights make them recite a script.
//!
//! Token `b` is the byte `b`, so a prompt's tokens can be counted by eye. The two special tokens follow, and then the
//! longer pieces of a script.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

pub const START: u32 = 256;
pub const END: u32 = 257;
pub const VOCABULARY: usize = 288;
pub const HIDDEN: usize = 64;

/// So long that reading a prompt of this size takes far longer than any test waits.
pub const CONTEXT: usize = 1 << 19;

const TEMPLATE: &str = "{% for m in messages %}\
    {% if m.content == 'refuse' %}{{ raise_exception('no thanks') }}{% endif %}\
    <|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}<|im_start|>{{ greeting }}\n";

/// A model that writes noise, by default at temperature 1.
pub fn random(parent: &Path, name: &str) -> PathBuf {
    let mut state = 1u64;
    write(parent.join(name), &[], |name, _, _| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        if name.contains("norm") { 1.0 } else { ((state >> 40) as f32 / (1 << 24) as f32 - 0.5) * 0.6 }
    })
}

/// A greedy model that writes `pieces`, one token each, and then stops. The pieces must differ from each other and
/// from the prompt's last token.
///
/// Its layers add nothing. The embedding of piece `i` is the unit vector `i + 1`, that of any other token is unit
/// vector 0, and the head maps unit vector `i` to piece `i`. So the next token's logit is `sqrt(HIDDEN)` and all others
/// are zero.
pub fn scripted(parent: &Path, name: &str, pieces: &[&[u8]]) -> PathBuf {
    let id = |(index, piece): (usize, &&[u8])| if let [byte] = piece { usize::from(*byte) } else { 258 + index };
    let script: Vec<usize> = pieces.iter().enumerate().map(id).collect();
    let folder = write(parent.join(name), pieces, |name, row, column| {
        f32::from(match name {
            "model.embed_tokens.weight" => column == script.iter().position(|&id| id == row).map_or(0, |at| at + 1),
            "lm_head.weight" => column <= script.len() && row == script.get(column).copied().unwrap_or(END as usize),
            _ => name.contains("norm"),
        })
    });
    fs::write(folder.join("generation_config.json"), r#"{"do_sample": false}"#).unwrap();
    folder
}

/// Recites `Hello, big world!` in five tokens.
pub fn greeter(parent: &Path) -> PathBuf {
    scripted(parent, "greeter", &[b"Hello", b",", b" big", b" world", b"!"])
}

fn write(folder: PathBuf, pieces: &[&[u8]], weight: impl FnMut(&str, usize, usize) -> f32) -> PathBuf {
    let config = json!({
        "model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": HIDDEN, "intermediate_size": HIDDEN,
        "num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 8, "rms_norm_eps": 1e-12,
        "max_position_embeddings": CONTEXT, "rope_theta": 10000.0, "tie_word_embeddings": false, "eos_token_id": END,
    });
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
    fs::write(folder.join("tokenizer.json"), tokenizer(pieces).to_string()).unwrap();
    fs::write(folder.join("chat_template.jinja"), format!("{TEMPLATE}\n")).unwrap();
    fs::write(folder.join("model.safetensors"), safetensors(weight)).unwrap();
    folder
}

fn safetensors(mut weight: impl FnMut(&str, usize, usize) -> f32) -> Vec<u8> {
    let mut names = vec!["model.embed_tokens".to_string(), "lm_head".into(), "model.norm".into()];
    for layer in 0..2 {
        let attention = ["q", "k", "v", "o"].map(|part| format!("self_attn.{part}_proj"));
        let mlp = ["gate", "up", "down"].map(|part| format!("mlp.{part}_proj"));
        let norms = ["input", "post_attention"].map(|part| format!("{part}_layernorm"));
        names.extend(attention.iter().chain(&mlp).chain(&norms).map(|name| format!("model.layers.{layer}.{name}")));
    }
    let (mut header, mut data) = (Map::new(), Vec::new());
    for name in names.iter().map(|name| format!("{name}.weight")) {
        let shape = match &name {
            name if name.contains("norm") => vec![HIDDEN],
            name if name.contains("layers") => vec![HIDDEN, HIDDEN],
            _ => vec![VOCABULARY, HIDDEN],
        };
        let start = data.len();
        data.extend((0..shape.iter().product()).flat_map(|at| weight(&name, at / HIDDEN, at % HIDDEN).to_le_bytes()));
        header.insert(name, json!({"dtype": "F32", "shape": shape, "data_offsets": [start, data.len()]}));
    }
    let header = Value::Object(header).to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}

fn tokenizer(pieces: &[&[u8]]) -> Value {
    // GPT-2's alphabet: a printable byte is itself, and the others count up from U+0100.
    let printable = |byte: &u8| matches!(byte, 33..=126 | 161..=172 | 174..);
    let letter = |byte: &u8| match printable(byte) {
        true => char::from(*byte),
        false => char::from_u32(256 + (0..*byte).filter(|byte| !printable(byte)).count() as u32).unwrap(),
    };
    let specials = [(START, "<|im_start|>"), (END, "<|im_end|>")];
    let mut vocab: Map<_, _> = (0..=255).map(|byte| (letter(&byte).to_string(), json!(byte))).collect();
    vocab.extend(specials.map(|(id, text)| (text.into(), json!(id))));
    for (index, piece) in pieces.iter().enumerate().filter(|(_, piece)| piece.len() > 1) {
        vocab.insert(piece.iter().map(letter).collect(), json!(258 + index));
    }
    let added = specials.map(|(id, text)| {
        json!({"id": id, "content": text, "special": true, "single_word": false, "lstrip": false, "rstrip": false,
               "normalized": false})
    });
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    json!({
        "version": "1.0", "added_tokens": added, "pre_tokenizer": bytes, "decoder": bytes,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    })
}
