//! GGUF tensors under the names, and with the order of rows, that transformers gives them.

use super::{Metadata, config, gemma4, latent};
use crate::tensor::{Order, Restore, Tensor, Tensors};
use crate::unpack::Fp4;
use crate::{Config, Error};

const MODEL_PARTS: [(&str, &str); 6] = [
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
    ("output_hc_fn.weight", "model.hc_head.hc_fn"),
    ("output_hc_base.weight", "model.hc_head.hc_base"),
    ("output_hc_scale.weight", "model.hc_head.hc_scale"),
];

const LAYER_PARTS: [(&str, &str); 20] = [
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_output", "self_attn.o_proj"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("ffn_gate_inp", "mlp.gate"),
    ("ffn_gate_exps", "mlp.experts.gate_proj"),
    ("ffn_up_exps", "mlp.experts.up_proj"),
    ("ffn_gate_up_exps", "mlp.experts.gate_up_proj"),
    ("ffn_down_exps", "mlp.experts.down_proj"),
    ("ffn_gate_inp_shexp", "mlp.shared_expert_gate"),
    ("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_expert.up_proj"),
    ("ffn_down_shexp", "mlp.shared_expert.down_proj"),
];

/// These come before [`LAYER_PARTS`].
const GEMMA3_PARTS: [(&str, &str); 3] = [
    ("post_attention_norm", "post_attention_layernorm"),
    ("ffn_norm", "pre_feedforward_layernorm"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
];

const QWEN35_PARTS: [(&str, &str); 10] = [
    ("post_attention_norm", "post_attention_layernorm"),
    ("attn_qkv", "linear_attn.in_proj_qkv"),
    ("attn_gate", "linear_attn.in_proj_z"),
    ("ssm_beta", "linear_attn.in_proj_b"),
    ("ssm_alpha", "linear_attn.in_proj_a"),
    ("ssm_conv1d", "linear_attn.conv1d"),
    ("ssm_norm", "linear_attn.norm"),
    ("ssm_out", "linear_attn.out_proj"),
    ("ssm_a", "linear_attn.A_log"),
    ("ssm_dt.bias", "linear_attn.dt_bias"),
];

/// What the first predicting layer has beside the parts of any layer.
const PREDICTION_PARTS: [(&str, &str); 4] = [
    ("nextn.eh_proj", "mtp.fc"),
    ("nextn.enorm", "mtp.pre_fc_norm_embedding"),
    ("nextn.hnorm", "mtp.pre_fc_norm_hidden"),
    ("nextn.shared_head_norm", "mtp.norm"),
];

const FLINT_PARTS: [(&str, &str); 1] = [("attn_sinks.weight", "self_attn.softmax_offset")];

const GPT_OSS_PARTS: [(&str, &str); 3] = [
    ("post_attention_norm", "post_attention_layernorm"),
    ("attn_sinks.weight", "self_attn.sinks"),
    ("ffn_gate_inp", "mlp.router"),
];

/// A tensor that has no other name keeps its own, and a family then refuses it by that.
pub(super) fn translate(metadata: &Metadata, config: &Config, mut tensors: Tensors) -> Result<Tensors, Error> {
    let architecture = config::architecture(metadata)?;
    let (own_parts, shifts_norms): (&[_], _) = match architecture {
        "gemma3" => (&GEMMA3_PARTS, true),
        "qwen35" | "qwen35moe" => (&QWEN35_PARTS, true),
        "gemma4" => (&gemma4::LAYER_PARTS, false),
        "glm-dsa" => (&latent::GLM_PARTS, false),
        "deepseek4" => (&latent::DEEPSEEK_PARTS, false),
        "flint" => (&FLINT_PARTS, false),
        "gpt-oss" => (&GPT_OSS_PARTS, false),
        _ => (&[], false),
    };
    // For this architecture llama.cpp rotates neighbouring elements, so its converter moves the query and key rows
    // that transformers pairs (`i` and `i + head / 2`) next to each other.
    let interleaves = architecture == "llama";
    let head = count(config, "head_dim");
    let head = head.filter(|&size| interleaves && size > 0 && size.is_multiple_of(2));

    apply_factors(architecture, &mut tensors)?;
    let mut translated = Tensors::new();
    for (name, mut tensor) in tensors.into_iter().flat_map(|(name, tensor)| unmerge(config, name, tensor)) {
        if name.contains(".attn_q.") || name.contains(".attn_k.") {
            // Rows that are not whole heads are left alone: no family will take that shape.
            let head = head.filter(|&head| tensor.shape.first().is_some_and(|rows| rows % head == 0));
            tensor.order = head.map_or(Order::Plain, Order::Interleaved);
        } else if name.contains(".ffn_gate_inp_shexp.") && tensor.shape.len() == 1 {
            tensor.shape.insert(0, 1);
        }
        let name = rename(config, own_parts, &name).unwrap_or(name);
        tensor.join_heads(&name);
        if name.ends_with(".A_log") {
            tensor.restore = Some(Restore::NegatedExp);
        } else if shifts_norms {
            tensor.restore = Restore::of_shifted_norm(&name);
        }
        if translated.insert(name.clone(), tensor).is_some() {
            return Err(Error::damaged(metadata.path(), format!("two of its tensors stand for `{name}`")));
        }
    }
    Ok(translated)
}

/// An NVFP4 tensor has its factor beside it, and one for quantizing activations, which we do not.
fn apply_factors(architecture: &str, tensors: &mut Tensors) -> Result<(), Error> {
    tensors.retain(|name, _| !name.ends_with(".input_scale"));
    let layers: Vec<_> = tensors.keys().filter_map(|name| name.strip_suffix(".scale")).map(String::from).collect();
    // Gemma 4's router has a factor for each expert, into which the converter has multiplied that of the down matrix.
    for layer in layers.iter().filter(|layer| architecture != "gemma4" || !layer.ends_with(".ffn_down_exps")) {
        let (name, weight) = (format!("{layer}.scale"), format!("{layer}.weight"));
        let factors = tensors[&name].clone();
        if let Some(weight) = tensors.get_mut(&weight).filter(|weight| weight.type_name() == Fp4::Nv.name())
            && weight.multiply(&factors, |factor| factor)?
        {
            tensors.remove(&name);
        }
    }
    Ok(())
}

fn count(config: &Config, key: &str) -> Option<usize> {
    usize::try_from(config.get(key)?.as_u64()?).ok()
}

/// Newer converters store a delta layer's four input matrices as two.
fn unmerge(config: &Config, name: String, tensor: Tensor) -> Vec<(String, Tensor)> {
    let parts = || {
        let (layer, part) = name.strip_suffix(".weight")?.rsplit_once('.')?;
        let heads = count(config, "linear_num_value_heads")?;
        let (names, second_rows) = match part {
            "attn_qkv_gate" => (["attn_qkv", "attn_gate"], heads.checked_mul(count(config, "linear_value_head_dim")?)?),
            "ssm_beta_alpha" => (["ssm_beta", "ssm_alpha"], heads),
            _ => return None,
        };
        let halves = tensor.split(tensor.shape.first()?.checked_sub(second_rows)?)?;
        Some(names.map(|part| format!("{layer}.{part}.weight")).into_iter().zip(halves).collect())
    };
    parts().unwrap_or_else(|| vec![(name, tensor)])
}

fn rename(config: &Config, own_parts: &[(&str, &str)], name: &str) -> Option<String> {
    let Some((layer, part)) = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.')) else {
        return look_up(&MODEL_PARTS, name).or_else(|| look_up(&gemma4::MODEL_PARTS, name));
    };
    let ours = look_up(own_parts, part).or_else(|| look_up(&LAYER_PARTS, part));
    let predicting = || {
        let index = layer.parse::<usize>().ok()?.checked_sub(count(config, "num_hidden_layers")?)?;
        (index < count(config, "mtp_num_hidden_layers")?).then_some(index)
    };
    match predicting() {
        Some(0) if look_up(&PREDICTION_PARTS, part).is_some() => look_up(&PREDICTION_PARTS, part),
        Some(index) => Some(format!("mtp.layers.{index}.{}", ours.as_deref().unwrap_or(part))),
        None => Some(format!("model.layers.{layer}.{}", ours?)),
    }
}

/// An entry stands for a whole name, or for what precedes its `.weight` or `.bias`.
fn look_up(table: &[(&str, &str)], name: &str) -> Option<String> {
    table.iter().find_map(|(theirs, ours)| {
        let kind = name.strip_prefix(theirs).filter(|kind| ["", ".weight", ".bias"].contains(kind))?;
        Some(format!("{ours}{kind}"))
    })
}
