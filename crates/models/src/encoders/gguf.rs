//! The encoders' GGUF files, as llama.cpp and Ollama write them.

use dalsegno_checkpoint::Error;
use serde_json::json;

use super::{modernbert, nomic};
use crate::import::gguf::{Gguf, Hook, Renames, look_up};

/// A family's names for the tensors.
struct Names {
    model: Renames,
    /// Before a layer's number.
    layers: &'static str,
    /// After `blk.N.`.
    parts: Renames,
}

const BERT: Names = Names {
    model: &[
        ("token_embd", "embeddings.word_embeddings"),
        ("token_types", "embeddings.token_type_embeddings"),
        ("position_embd", "embeddings.position_embeddings"),
        ("token_embd_norm", "embeddings.LayerNorm"),
    ],
    layers: "encoder.layer",
    parts: &[
        ("attn_q", "attention.self.query"),
        ("attn_k", "attention.self.key"),
        ("attn_v", "attention.self.value"),
        ("attn_output", "attention.output.dense"),
        ("attn_output_norm", "attention.output.LayerNorm"),
        ("ffn_up", "intermediate.dense"),
        ("ffn_down", "output.dense"),
        ("layer_output_norm", "output.LayerNorm"),
    ],
};

const NOMIC: Names = Names {
    model: &[
        ("token_embd", "embeddings.word_embeddings"),
        ("token_types", "embeddings.token_type_embeddings"),
        ("token_embd_norm", "emb_ln"),
    ],
    layers: "encoder.layers",
    parts: &[
        ("attn_qkv", "attn.Wqkv"),
        ("attn_output", "attn.out_proj"),
        ("attn_output_norm", "norm1"),
        ("ffn_up", "mlp.fc11"),
        ("ffn_gate", "mlp.fc12"),
        ("ffn_down", "mlp.fc2"),
        ("layer_output_norm", "norm2"),
    ],
};

const MODERNBERT: Names = Names {
    model: &[
        ("token_embd", "embeddings.tok_embeddings"),
        ("token_embd_norm", "embeddings.norm"),
        ("output_norm", "final_norm"),
        ("output", "decoder"),
        ("cls", "head.dense"),
        ("cls.norm", "head.norm"),
        ("cls.output", "classifier"),
    ],
    layers: "layers",
    parts: &[
        ("attn_norm", "attn_norm"),
        ("attn_qkv", "attn.Wqkv"),
        ("attn_output", "attn.Wo"),
        ("ffn_norm", "mlp_norm"),
        ("ffn_up", "mlp.Wi"),
        ("ffn_down", "mlp.Wo"),
    ],
};

const BERT_KEYS: Renames = &[("attention.layer_norm_epsilon", "layer_norm_eps"), ("hidden_activation", "hidden_act")];

/// The converter takes the epsilon that transformers uses, `norm_eps`, for that of an RMS norm. It overrides the other.
const MODERNBERT_KEYS: Renames = &[
    ("attention.layer_norm_epsilon", "norm_eps"),
    ("attention.layer_norm_rms_epsilon", "norm_eps"),
    ("attention.sliding_window", "local_attention"),
    ("rope.freq_base_swa", "local_rope_theta"),
    ("hidden_activation", "hidden_activation"),
    ("classifier.activation", "classifier_activation"),
];

/// The `pooling_type` of the first token.
const FIRST_TOKEN: i64 = 2;

pub(crate) fn hook(architecture: &str) -> Option<Hook> {
    match architecture {
        "bert" => Some(bert),
        "nomic-bert" => Some(nomic_bert),
        "modern-bert" => Some(modern_bert),
        _ => None,
    }
}

fn bert(file: &mut Gguf<'_>) -> Result<(), Error> {
    like_bert(file, &BERT)
}

fn nomic_bert(file: &mut Gguf<'_>) -> Result<(), Error> {
    file.set("model_type", nomic::MODEL_TYPE);
    like_bert(file, &NOMIC)
}

/// The converter drops the pooler that such a classifier reads.
fn like_bert(file: &mut Gguf<'_>, names: &Names) -> Result<(), Error> {
    if file.stored.tensors.keys().any(|name| name.starts_with("cls.")) {
        return Err(Error::not_a_model(
            &file.stored.path,
            "a BERT reranker in GGUF is not supported; use its safetensors",
        ));
    }
    file.carry(BERT_KEYS);
    file.set("type_vocab_size", file.rows("token_types.weight"));
    rename(file, names)
}

fn modern_bert(file: &mut Gguf<'_>) -> Result<(), Error> {
    file.set("model_type", modernbert::MODEL_TYPE);
    file.carry(MODERNBERT_KEYS);
    file.read_windows();
    if let Some(period) = file.remove("sliding_window_pattern") {
        file.set("global_attn_every_n_layers", period);
    }
    let full = file.remove("rope_parameters");
    file.set("rope_parameters", json!({ "full_attention": full }));
    for (key, tensor) in [("attention", "blk.0.attn_qkv"), ("norm", "output_norm"), ("classifier", "cls")] {
        file.set(&format!("{key}_bias"), file.has(&format!("{tensor}.bias")));
    }
    // llama.cpp takes the mean if the file does not say.
    let takes_first = file.integer("classifier.pooling_type") == Some(FIRST_TOKEN);
    file.set("classifier_pooling", if takes_first { "cls" } else { "mean" });
    rename(file, &MODERNBERT)
}

fn rename(file: &mut Gguf<'_>, names: &Names) -> Result<(), Error> {
    let ours = |name: &str| match name.strip_prefix("blk.").and_then(|rest| rest.split_once('.')) {
        Some((layer, part)) => Some(format!("{}.{layer}.{}", names.layers, look_up(names.parts, part)?)),
        None => look_up(names.model, name),
    };
    file.stored.rewrite(|name, tensor| [(ours(&name).unwrap_or(name), tensor)])
}
