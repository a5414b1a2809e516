//! GPTQ, AWQ, compressed-tensors and ModelOpt. `tools/quantized_fixtures.py` makes the fixtures.

use std::collections::BTreeMap;
use std::fs;

use dalsegno_checkpoint::{Checkpoint, Error};
use dalsegno_plan::{Encoding, Rows};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{assert_mentions, assert_refused, fixture, folder, open, raw_safetensors, values};

const ROWS: usize = 32;
/// The first of the rows that the fixtures have the values of, and how many those are.
const FIRST: usize = 6;
const EXPECTED: usize = 8;

/// Checks each layer of a folder, both whole and as the second of two parts. Returns their encodings.
fn compare_with_expected(folder: &std::path::Path) -> BTreeMap<String, Encoding> {
    let mut layers = Vec::new();
    let checkpoint = Checkpoint::open(folder, |_, stored| {
        for (name, tensor) in &stored.tensors {
            let layer = name.strip_suffix(".weight").or(name.strip_suffix(".expected"));
            assert!(layer.is_some(), "`{name}` is left over");
            layers.extend(name.strip_suffix(".weight").map(|layer| (layer.to_owned(), tensor.clone())));
        }
        Ok(())
    });
    let checkpoint = checkpoint.unwrap();
    let compare = |(layer, tensor): (String, dalsegno_checkpoint::Tensor)| {
        let (name, columns) = (format!("{layer}.weight"), tensor.shape[1]);
        let expected = checkpoint.matrix(&format!("{layer}.expected"), EXPECTED, columns).unwrap();
        let order = checkpoint.column_order(&name).unwrap().unwrap_or_else(|| (0..columns as u32).collect());
        let expected = values(&expected, 0..EXPECTED);
        let expected: Vec<_> =
            expected.chunks(columns).flat_map(|row| order.iter().map(|&column| row[column as usize])).collect();

        let whole = checkpoint.matrix(&name, ROWS, columns).unwrap();
        assert!(values(&whole, 0..ROWS)[FIRST * columns..][..expected.len()] == expected, "{layer}");
        assert!(values(&whole, FIRST..FIRST + EXPECTED) == expected, "{layer}");
        assert!(values(&whole, 3..3).is_empty() && whole.source.read(0..ROWS + 1, &mut Rows::default()).is_err());
        let [_, rest] = tensor.split(FIRST - 1).unwrap();
        assert!(values(&rest.matrix(&name).unwrap(), 1..1 + EXPECTED) == expected, "a part of {layer}");
        (layer, whole.encoding)
    };
    layers.into_iter().map(compare).collect()
}

/// A fixture with some keys of its quantization set, and with its header and data edited.
fn changed(name: &str, changes: &Value, edit: impl FnOnce(&mut Value, &mut [u8])) -> TempDir {
    let mut config: Value = serde_json::from_slice(&fs::read(fixture(name).join("config.json")).unwrap()).unwrap();
    config["quantization_config"].as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let mut file = fs::read(fixture(name).join("model.safetensors")).unwrap();
    let length = u64::from_le_bytes(*file.first_chunk().unwrap()) as usize;
    let (header, data) = file[8..].split_at_mut(length);
    let mut header = serde_json::from_slice(header).unwrap();
    edit(&mut header, data);
    folder(&[("config.json", config.to_string().as_bytes()), ("model.safetensors", &raw_safetensors(&header, data))])
}

fn read(folder: &TempDir, name: &str, columns: usize) -> Result<(), Error> {
    Ok(open(folder.path())?.matrix(name, ROWS, columns)?.source.read(0..ROWS, &mut Rows::default())?)
}

#[test]
fn every_layer_stays_packed_and_unpacks_to_the_values_of_its_makers_library() {
    for (name, count) in [("gptq", 5), ("gptq_v2", 2), ("gptq_sym", 2), ("awq", 2), ("compressed", 9), ("modelopt", 5)]
    {
        let encodings = compare_with_expected(&fixture(name));
        assert_eq!(encodings.len(), count, "{name}");
        assert!(!encodings.values().any(|encoding| matches!(encoding, Encoding::Float(_))), "{name}");
    }
}

#[test]
fn symmetric_layers_have_no_minimums_unless_the_config_makes_exceptions() {
    for (changes, mins) in [(json!({}), false), (json!({"dynamic": {"+:.*mlp.*": {"sym": false}}}), true)] {
        let encodings = compare_with_expected(changed("gptq_sym", &changes, |_, _| ()).path());
        assert!(encodings.values().all(|it| matches!(it, Encoding::Quantized(scheme) if scheme.mins == mins)));
    }
}

#[test]
fn auto_round_is_read_as_the_form_that_it_packs_in() {
    for (name, format, count) in [("gptq", "auto_gptq", 5), ("gptq_sym", "auto_gptq", 2), ("awq", "auto_awq", 2)] {
        let stated = json!({
            "quant_method": "auto-round", "packing_format": format!("auto_round:{format}"), "data_type": "int",
            "extra_config": {"bits8": {"bits": 8}},
        });
        assert_eq!(compare_with_expected(changed(name, &stated, |_, _| ()).path()).len(), count);
    }
}

#[test]
fn a_summary_counts_every_byte_of_a_layer() {
    let summary = open(&fixture("gptq_sym")).unwrap().summary();
    let file = fs::read(fixture("gptq_sym/model.safetensors")).unwrap();
    assert_eq!(summary.bytes, file.len() as u64 - 8 - u64::from_le_bytes(*file.first_chunk().unwrap()));
    assert_eq!(summary.weight_types[..2], [("4-bit in groups of 64".into(), 4096), ("8-bit by row".into(), 3072)]);
}

#[test]
fn the_quantization_is_found_wherever_writers_state_it() {
    let weights = fs::read(fixture("modelopt/model.safetensors")).unwrap();
    let stated = json!({"quant_algo": "MIXED_PRECISION"});
    for (config, beside) in [
        (json!({"quantization_config": stated}), json!({})),
        (json!({"text_config": {"quantization_config": stated}}), json!({})),
        (json!({"quantization_config": {"quant_method": "fp8"}}), json!({})),
        (json!({}), json!({"quantization": stated})),
    ] {
        let [config, beside] = [config, beside].map(|it| it.to_string().into_bytes());
        let files = [("config.json", &config[..]), ("hf_quant_config.json", &beside), ("model.safetensors", &weights)];
        assert_eq!(compare_with_expected(folder(&files).path()).len(), 5);
    }
}

#[test]
fn forms_that_would_be_misread_are_refused_by_key() {
    for (name, changes, word) in [
        ("gptq", json!({"checkpoint_format": "marlin"}), "`checkpoint_format` \"marlin\""),
        ("gptq", json!({"format": "gptq_p"}), "`format` \"gptq_p\""),
        ("gptq", json!({"pack_dtype": "int16"}), "`pack_dtype` \"int16\""),
        ("gptq", json!({"rotation": "hadamard"}), "`rotation`"),
        ("gptq", json!({"quant_method": "auto-round", "packing_format": "auto_round"}), "`packing_format`"),
        ("gptq", json!({"quant_method": "auto-round", "data_type": "mx_fp"}), "`data_type` \"mx_fp\""),
        ("awq", json!({"version": "gemv"}), "`version` \"gemv\""),
        ("awq", json!({"backend": "llm-awq"}), "`backend` \"llm-awq\""),
        ("compressed", json!({"format": "marlin-24"}), "`format` \"marlin-24\""),
        ("compressed", json!({"config_groups": {"a": {"format": "lut-b"}}}), "`format` \"lut-b\""),
        ("compressed", json!({"sparsity_config": {"format": "sparse-24-bitmask"}}), "sparse-24-bitmask"),
        ("compressed", json!({"transform_config": {"config_groups": {}}}), "`transform_config`"),
        ("modelopt", json!({"quant_algo": "W4A8_AWQ"}), "`quant_algo` \"W4A8_AWQ\""),
        ("modelopt", json!({"quantized_layers": {"a": {"quant_algo": "NVFP4_SVD"}}}), "NVFP4_SVD"),
    ] {
        assert_refused(changed(name, &changes, |_, _| ()).path(), &[word]);
    }
}

#[test]
fn a_layer_whose_tensors_do_not_fit_each_other_is_refused_by_name() {
    for (name, tensor, key, value) in [
        ("gptq", "bits4.qweight", "shape", json!([32, 8])),
        ("gptq", "bits4.qweight", "shape", json!([16, 32])),
        ("gptq", "bits4.qweight", "shape", json!([0, 32])),
        ("gptq", "bits4.qzeros", "shape", json!([1, 8])),
        ("gptq", "bits4.scales", "shape", json!([64])),
        ("gptq", "bits4.g_idx", "shape", json!([63])),
        ("gptq", "bits4.g_idx", "dtype", json!("F32")),
        ("awq", "group32.qweight", "shape", json!([8, 32])),
        ("compressed", "w4.weight_scale", "shape", json!([2, 32])),
        ("compressed", "w4.weight_shape", "dtype", json!("F64")),
        ("compressed", "w4_asymmetric.weight_zero_point", "shape", json!([2, 8])),
    ] {
        let folder = changed(name, &json!({}), |header, _| header[tensor][key] = value);
        assert_refused(folder.path(), &[&format!("`{}`", tensor.split_once('.').unwrap().0), "codes of I32"]);
    }
}

#[test]
fn zero_points_or_groups_that_contradict_the_config_are_an_error() {
    let mislabelled = changed("gptq_sym", &json!({"checkpoint_format": "gptq_v2"}), |_, _| ());
    assert_mentions(read(&mislabelled, "act_order.weight", 128).unwrap_err(), &["act_order", "zero point of 7"]);
    for group in [1, 2, -1, i32::MAX] {
        let folder = changed("gptq", &json!({}), |header, data| {
            let start = header["bits4.g_idx"]["data_offsets"][0].as_u64().unwrap() as usize;
            data[start..][..4].copy_from_slice(&group.to_le_bytes());
        });
        assert_mentions(read(&folder, "bits4.weight", 64).unwrap_err(), &["bits4", "`g_idx`", "32 columns"]);
    }
}
