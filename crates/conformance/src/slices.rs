//! A model that is cut by layers, with each slice on a back end of its own.
#![allow(missing_docs, reason = "a check's name states it")]

use dalsegno_plan::{Adapter, Backend, Plan, PrivateKv, RowInputs, Segment, Token};

use crate::Load;
use crate::encoders::{encoder, rotary_encoders};
use crate::support::{Outputs, assert_same_bits, families, hold, tokens};

/// A plan on a back end, with one stream.
struct Stage {
    backend: Box<dyn Backend>,
    kv: PrivateKv,
    /// A device keeps its own copy with the adapter, so each stage has one.
    adapter: Adapter,
}

/// The last stage's outputs, for the last row of each chunk if it has a head.
fn through(load: Load, whole: &Plan, plans: &[Plan], tokens: &[Token], chunks: &[usize]) -> Outputs {
    let stage = |plan| {
        let (mut backend, adapter) = (load(plan), Adapter::seeded(whole, 4, 1));
        backend.adapter_host().inspect(|host| host.place(&adapter).unwrap());
        Stage { kv: hold(&mut *backend, tokens.len()), backend, adapter }
    };
    let (mut stages, mut outputs, mut start) = (Vec::from_iter(plans.iter().map(stage)), Vec::new(), 0);
    for chunk in chunks {
        let mut activations = Vec::new();
        for Stage { backend, kv, adapter } in &mut stages {
            let inputs = RowInputs { activations: &activations, ..RowInputs::default() };
            let segment =
                Segment { inputs, adapter: Some(adapter), ..kv.segment(start, &tokens[start..][..*chunk], 1) };
            backend.forward(&[segment]).unwrap();
            activations = backend.outputs().unwrap();
        }
        outputs.extend(activations);
        start += chunk;
    }
    outputs
}

fn check_every_cut(load: Load, name: &str, plan: &Plan, chunks: &[usize]) {
    let (tokens, layers) = (tokens(plan, chunks.iter().sum(), 0), plan.layers());
    let expected = through(load, plan, std::slice::from_ref(plan), &tokens, chunks);
    let cuts = Vec::from_iter((1..layers).filter(|&layer| plan.can_cut_before(layer)));
    assert!(!cuts.is_empty(), "{name} cannot be cut");
    for cut in cuts {
        let slices = [0..cut, cut..layers].map(|layers| plan.slice(layers).unwrap());
        assert_same_bits(&through(load, plan, &slices, &tokens, chunks), &expected, &format!("{name} cut at {cut}"));
    }
}

pub fn two_slices_have_the_bits_of_the_whole(load: Load) {
    // Every layer of this shape takes part in a shared KV cache. Without that, its inputs for each layer cross the cut.
    const UNCUT: &str = "tiny-gemma4";
    let mut config = dalsegno_models::shape(UNCUT, "q4_k_m").unwrap().config().clone();
    config["num_kv_shared_layers"] = 0.into();
    let unshared = dalsegno_models::plan(&dalsegno_models::synthetic(config.into(), "q4_k_m").unwrap()).unwrap();
    for (name, plan) in families("q4_k_m").filter(|(name, _)| *name != UNCUT).chain([(UNCUT, unshared)]) {
        check_every_cut(load, name, &plan, &[37, 1, 5]);
    }
}

pub fn slices_of_an_encoder_have_the_bits_of_the_whole(load: Load) {
    check_every_cut(load, "MPNet", &encoder("mpnet", "gelu", false), &[40]);
    for (name, plan) in rotary_encoders() {
        check_every_cut(load, name, &plan, &[40]);
    }
}
