//! What a slice of a plan holds. That slices have the bits of the whole is checked on every device, by `dalsegno-conformance`.

use dalsegno_plan::{Plan, SliceError};

fn shape(name: &str) -> Plan {
    dalsegno_models::plan(&dalsegno_models::shape(name, "q4_0").unwrap()).unwrap()
}

#[test]
fn every_family_states_as_many_layers_as_its_config() {
    for name in dalsegno_models::shape_names().into_iter().filter(|name| name.starts_with("tiny-")) {
        let checkpoint = dalsegno_models::shape(name, "q4_0").unwrap();
        assert_eq!(checkpoint.config()["num_hidden_layers"], shape(name).layers(), "{name}");
    }
}

#[test]
fn slices_share_out_the_weights_the_pages_and_the_state() {
    for name in ["tiny-qwen3.5", "tiny-glm", "tiny-deepseek-v4"] {
        let whole = shape(name);
        let slices: Vec<_> = (0..whole.layers()).map(|layer| whole.slice(layer..layer + 1).unwrap()).collect();
        let sizes = |plan: &Plan| {
            // The embedding may also serve the heads.
            let weights = plan.matrices[1..].iter().map(|matrix| matrix.rows * matrix.columns).sum();
            [weights, plan.layout().page_bytes(), plan.layout().state_bytes()]
        };
        let together = slices.iter().map(sizes).fold([0; 3], |sums, own| [0, 1, 2].map(|kind| sums[kind] + own[kind]));
        assert_eq!(together, sizes(&whole), "{name}");
        assert!(slices.array_windows().all(|[before, after]| before.trunk.outputs == after.trunk.inputs), "{name}");
    }
}

#[test]
fn a_cut_is_refused_outside_the_model_and_between_layers_that_share_their_kv_cache() {
    let plan = shape("tiny-gemma4");
    let count = plan.layers();
    assert_eq!(plan.slice(count - 1..count).unwrap_err(), SliceError::SharedKv(count - 1));
    assert_eq!(plan.slice(0..count + 1).unwrap_err(), SliceError::Range { layers: 0..count + 1, count });
    assert_eq!(plan.slice(1..1).unwrap_err(), SliceError::Range { layers: 1..1, count });
}

#[test]
fn a_cut_is_refused_inside_the_tail() {
    let mut plan = shape("tiny-llama");
    plan.trunk.tail = Some(plan.trunk.layers[1] - 1);
    assert_eq!(plan.slice(0..1).unwrap_err(), SliceError::InTail(1));
}
