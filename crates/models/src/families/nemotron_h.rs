//! Nemotron-H and Nemotron 3: each layer is just one block, which is Mamba2, attention without positions, an MLP, or
//! experts. MLPs and experts have no gate, and square a ReLU. The routed experts may work in a narrower space.

use dalsegno_checkpoint::{Checkpoint, Error as FileError, Stored};
use dalsegno_plan::{Change, Experts, Op, Plan, Unary, Write};
use serde_json::{Value, json};

use super::Family;
use crate::Error;
use crate::blocks::dimensions::MAX_MLP_WIDTH;
use crate::blocks::experts::COUNT_KEYS;
use crate::blocks::{AttentionParts, Choice, Decoder, ExpertParts, MambaKeys, MambaParts, Shared, Style, rope};
use crate::import::gguf::{Gguf, Renames, deepseek, mamba};
use crate::import::respell;
use crate::settings::Settings;

pub(super) const FAMILY: Family = Family {
    model_types: &[("nemotron_h", plan)],
    safetensors: from_safetensors,
    gguf: &[("nemotron_h", from_gguf), ("nemotron_h_moe", from_gguf), ("nemotron_h_omni", from_ollama_omni)],
    shapes: &[("tiny-nemotron-h", tiny_nemotron_h)],
    ..Family::PLAIN
};

const DEFAULTS: [(&str, usize); 15] = [
    ("max_position_embeddings", 4096),
    ("num_key_value_heads", 8),
    ("head_dim", 128),
    ("intermediate_size", 21_504),
    ("mamba_num_heads", 128),
    ("mamba_head_dim", 64),
    ("n_groups", 8),
    ("ssm_state_size", 128),
    ("conv_kernel", 4),
    ("n_routed_experts", 8),
    ("n_shared_experts", 1),
    ("num_experts_per_tok", 2),
    ("moe_intermediate_size", 7688),
    ("moe_shared_expert_intermediate_size", 7688),
    ("routed_scaling_factor", 1),
];

const MAMBA_KEYS: MambaKeys = MambaKeys {
    heads: "mamba_num_heads",
    head_size: "mamba_head_dim",
    groups: "n_groups",
    state_size: "ssm_state_size",
    taps: "conv_kernel",
    bias: "use_bias",
    convolution_bias: "use_conv_bias",
};

#[derive(Clone, Copy)]
enum Block {
    Mamba,
    Attention,
    Mlp,
    Experts,
}

fn plan(checkpoint: &Checkpoint) -> Result<Plan, Error> {
    let settings = Settings::new(checkpoint.config()).with_defaults(&DEFAULTS);
    settings.require_neutral("mlp_hidden_act", |name| name == "relu2")?;
    settings.require_neutral("mamba_hidden_act", |name| name == "silu")?;
    settings.require_neutral("sliding_window", |window| window == 0)?;
    let (blocks, biased) = (blocks(&settings)?, settings.is_on("mlp_bias")?);
    let epsilon = settings.positive("layer_norm_epsilon")?.unwrap_or(1e-5);
    let settings = settings.with_default("rms_norm_eps", epsilon);
    let sizes = settings
        .clone()
        .without(&COUNT_KEYS)
        .without(&["num_hidden_layers"])
        .with_default("num_hidden_layers", blocks.len());

    let mut decoder = Decoder::styled(checkpoint, &sizes, Style { rope: rope::none, ..Style::LLAMA })?;
    let mamba = MambaParts::read(&settings, &MAMBA_KEYS, decoder.epsilon)?;
    for (layer, block) in decoder.layers().iter().zip(blocks) {
        match block {
            Block::Mamba => decoder.mamba(layer, &mamba)?,
            Block::Attention => decoder.attention(layer, AttentionParts::default())?,
            Block::Mlp => {
                start_feed_forward(&mut decoder, layer)?;
                let width = decoder.mlp_width()?;
                mlp(&mut decoder, &format!("{layer}.mlp"), width, biased)?;
            }
            Block::Experts => {
                start_feed_forward(&mut decoder, layer)?;
                experts(&mut decoder, layer, &settings, biased)?;
            }
        }
    }
    decoder.leave_out("mtp.");
    decoder.finish()
}

fn blocks(settings: &Settings) -> Result<Vec<Block>, Error> {
    let block = |name: &str| match name {
        "M" | "mamba" | "linear_attention" => Some(Block::Mamba),
        "*" | "attention" | "full_attention" => Some(Block::Attention),
        "-" | "mlp" => Some(Block::Mlp),
        "E" | "moe" => Some(Block::Experts),
        _ => None,
    };
    let key = ["layers_block_type", "layer_types"].into_iter().find(|key| settings.get(key).is_some());
    let key = key.unwrap_or("hybrid_override_pattern");
    let blocks =
        settings.read(key, "one of M, *, - and E for each layer, or a list of their names", |stated| match stated {
            Value::String(pattern) => pattern.matches(|_| true).map(block).collect(),
            _ => stated.as_array()?.iter().map(|name| block(name.as_str()?)).collect(),
        })?;
    blocks.ok_or_else(|| settings.missing(key))
}

/// Starts a layer that mixes no rows. No cut may lie inside the tail, so that starts here at the earliest.
fn start_feed_forward(decoder: &mut Decoder<'_>, layer: &str) -> Result<(), Error> {
    decoder.start_layer(layer);
    decoder.plan.trunk.start_tail();
    decoder.block_input(&format!("{layer}.input_layernorm")).map(drop)
}

fn mlp(decoder: &mut Decoder<'_>, name: &str, width: usize, biased: bool) -> Result<(), Error> {
    let inner = decoder.project(decoder.normed, [(format!("{name}.up_proj"), width)], biased, "inner")?;
    decoder.adjust(inner, Change::Activate(Unary::ReluSquared));
    decoder.add_to_residual(format!("{name}.down_proj"), inner, biased, None)
}

fn experts(decoder: &mut Decoder<'_>, layer: &str, settings: &Settings, biased: bool) -> Result<(), Error> {
    let name = |part: &str| format!("{layer}.{part}");
    let width = settings.required_count("moe_shared_expert_intermediate_size", 1..=MAX_MLP_WIDTH)?;
    let shared = Shared { name: "mlp.shared_experts", width, gated: false };
    let parts = ExpertParts { gated: false, shared: None, ..ExpertParts::grouped(settings)? };
    let routing = decoder.corrected_routing(layer, &parts, Choice::Corrected)?;
    let choice = routing.output;
    decoder.plan.trunk.push(Op::Route(routing));

    let Some(latent) = settings.count("moe_latent_size", 1..=MAX_MLP_WIDTH)? else {
        let mixture = decoder.mixture(layer, &ExpertParts { shared: Some(shared), ..parts }, choice)?;
        decoder.plan.trunk.push(Op::Experts(mixture));
        return Ok(());
    };
    let input = decoder.project(decoder.normed, [(name("mlp.fc1_latent_proj"), latent)], biased, "experts' input")?;
    let (mixture, output) =
        (decoder.mixture_over(layer, &parts, choice, input)?, decoder.buffer("experts' sum", latent));
    decoder.plan.trunk.push(Op::Experts(Experts { output, write: Write::Store, ..mixture }));
    decoder.add_to_residual(name("mlp.fc2_latent_proj"), output, biased, None)?;
    mlp(decoder, &name(shared.name), width, biased)
}

/// Every block is called `mixer`, so its parts tell which it is.
const NAMES: Renames = &[
    ("backbone.", "model."),
    ("model.embeddings.", "model.embed_tokens."),
    (".mixer.norm.", ".mamba.norm."),
    (".mixer.in_proj.", ".mamba.in_proj."),
    (".mixer.out_proj.", ".mamba.out_proj."),
    (".mixer.conv1d.", ".mamba.conv1d."),
    (".mixer.dt_bias", ".mamba.dt_bias"),
    (".mixer.A_log", ".mamba.A_log"),
    (".mixer.D", ".mamba.D"),
    (".mixer.q_proj.", ".self_attn.q_proj."),
    (".mixer.k_proj.", ".self_attn.k_proj."),
    (".mixer.v_proj.", ".self_attn.v_proj."),
    (".mixer.o_proj.", ".self_attn.o_proj."),
    (".mixer.", ".mlp."),
    (".switch_mlp.fc1.", ".switch_mlp.up_proj."),
    (".switch_mlp.fc2.", ".switch_mlp.down_proj."),
    ("model.norm_f.", "model.norm."),
];

fn from_safetensors(stored: &mut Stored) -> Result<(), FileError> {
    respell(stored, NAMES)?;
    stored.rewrite(|name, tensor| {
        let layer =
            name.strip_suffix(".norm.weight").filter(|layer| layer.ends_with(|last: char| last.is_ascii_digit()));
        [(layer.map(|layer| format!("{layer}.input_layernorm.weight")).unwrap_or(name), tensor)]
    })
}

const GGUF_KEYS: Renames = &[
    ("attention.layer_norm_epsilon", "layer_norm_epsilon"),
    ("expert_count", "n_routed_experts"),
    ("expert_shared_feed_forward_length", "moe_shared_expert_intermediate_size"),
    ("moe_latent_size", "moe_latent_size"),
];

const GGUF_NAMES: Renames = &[
    ("ffn_latent_down", "mlp.fc1_latent_proj"),
    ("ffn_latent_up", "mlp.fc2_latent_proj"),
    // Ollama's.
    ("ffn_latent_in", "mlp.fc1_latent_proj"),
    ("ffn_latent_out", "mlp.fc2_latent_proj"),
];

fn from_gguf(file: &mut Gguf<'_>) -> Result<(), FileError> {
    file.set("model_type", "nemotron_h");
    file.carry(GGUF_KEYS);
    // Ollama's files state neither of these.
    let latent = file.stored.tensors.keys().find(|name| name.ends_with(".ffn_latent_in.weight"));
    file.set_default("moe_latent_size", latent.and_then(|name| file.rows(name)));
    file.supply_splits("tekken");
    file.read_mamba(&MAMBA_KEYS);
    file.read_corrected_expert_keys();
    file.keep_largest("intermediate_size");
    file.set("mlp_bias", file.has_any(".ffn_up.bias"));
    let kinds = &[("ssm_in", "mamba"), ("attn_output", "attention"), ("ffn_gate_inp", "moe")];
    file.set("layers_block_type", file.layer_kinds(kinds, "mlp"));
    if let (Some(layers), Some(1..)) = (file.count("num_hidden_layers"), file.count("num_nextn_predict_layers")) {
        file.stored.tensors.retain(|name, _| !name.starts_with(&format!("blk.{layers}.")));
    }
    file.deinterleave_queries_and_keys();
    file.rename_tensors(&[GGUF_NAMES, mamba::NAMES, deepseek::NAMES].concat())
}

fn from_ollama_omni(file: &mut Gguf<'_>) -> Result<(), FileError> {
    file.leave_out_towers();
    from_gguf(file)
}

fn tiny_nemotron_h() -> Value {
    json!({
        "model_type": "nemotron_h", "vocab_size": 1024, "num_hidden_layers": 5, "hybrid_override_pattern": "ME*M-",
        "hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2,
        "head_dim": 64, "mamba_num_heads": 4, "n_groups": 2, "ssm_state_size": 32, "moe_intermediate_size": 256,
        "moe_shared_expert_intermediate_size": 256, "max_position_embeddings": 32_768, "tie_word_embeddings": false,
    })
}
