//! Stacks of experts, and the layouts of four-bit floats that no library here writes.

use dalsegno_checkpoint::{Checkpoint, Stacking};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{assert_refused, folder, open, raw_safetensors, values};

type Stored<'a> = (&'a str, &'a str, &'a [usize], Vec<u8>);

fn model(config: &Value, tensors: &[Stored<'_>]) -> TempDir {
    let (mut header, mut data) = (json!({}), Vec::new());
    for (name, dtype, shape, bytes) in tensors {
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [data.len(), data.len() + bytes.len()]});
        data.extend(bytes);
    }
    folder(&[("config.json", config.to_string().as_bytes()), ("model.safetensors", &raw_safetensors(&header, &data))])
}

fn counting(len: u16) -> Vec<u8> {
    (0..len).flat_map(|value| f32::from(value).to_le_bytes()).collect()
}

#[test]
fn a_fused_stack_is_parted_as_it_is_laid_out() {
    let stack = [("a.experts.gate_up_proj", "F32", &[2, 4, 4][..], counting(32))];
    for (stacking, second_row) in
        [(Stacking::Halves, [28.0, 29.0, 30.0, 31.0]), (Stacking::Alternating, [19.0, 23.0, 27.0, 31.0])]
    {
        let checkpoint =
            Checkpoint::open(model(&json!({}), &stack).path(), |_, stored| stored.unstack_experts(stacking)).unwrap();
        let up = checkpoint.matrix("a.experts.1.up_proj.weight", 2, 4).unwrap();
        // More often than it has rows.
        (0..3).for_each(|_| assert_eq!(values(&up, 1..2), second_row, "{stacking:?}"));
        assert_eq!((checkpoint.summary().parameters, checkpoint.summary().bytes), (32, 128));
    }
}

#[test]
fn a_transposed_stack_in_fp8_is_turned_with_its_scales() {
    const CODES: [(u8, f32); 5] = [(0x38, 1.0), (0x3c, 1.5), (0xc0, -2.0), (0x30, 0.5), (0x44, 3.0)];
    // Two experts of 48 inputs, with 32 outputs for the gate and 32 for the up matrix, in blocks of 16.
    let codes = (0..2 * 48 * 64).map(|index| CODES[index % 5].0).collect();
    let stack = [
        ("a.experts.gate_up_proj", "F8_E4M3", &[2, 48, 64][..], codes),
        ("a.experts.gate_up_proj_scale_inv", "F32", &[2, 3, 4], counting(24)),
    ];
    let folder = model(&json!({"quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 16]}}), &stack);
    let checkpoint = Checkpoint::open(folder.path(), |_, it| it.unstack_experts(Stacking::TransposedHalves)).unwrap();
    for (expert, part, first) in [(0, "gate", 0), (1, "gate", 0), (1, "up", 32)] {
        let weight = |input: usize, output: usize| {
            CODES[((expert * 48 + input) * 64 + output) % 5].1 * ((expert * 3 + input / 16) * 4 + output / 16) as f32
        };
        let matrix = checkpoint.matrix(&format!("a.experts.{expert}.{part}_proj.weight"), 32, 48).unwrap();
        for rows in [0..32, 13..19] {
            let expected = rows.clone().flat_map(|row| (0..48).map(move |input| weight(input, first + row)));
            assert_eq!(values(&matrix, rows), Vec::from_iter(expected), "{part} of {expert}");
        }
    }
}

#[test]
fn an_expert_that_is_stored_twice_is_refused() {
    let both = [
        ("a.switch_mlp.up_proj.weight", "F32", &[1, 1, 1][..], counting(1)),
        ("a.experts.0.up_proj.weight", "F32", &[1, 1], counting(1)),
    ];
    assert_refused(model(&json!({}), &both).path(), &["two of its tensors", "a.experts.0.up_proj.weight"]);
}

#[test]
fn each_writers_factor_scales_nvfp4_in_its_own_way() {
    let compressed =
        json!({"quantization_config": {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}});
    let modelopt = json!({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}});
    let mlx = json!({"quantization": {"mode": "nvfp4", "bits": 4, "group_size": 16}});
    for (config, [codes, scales, factor], stored) in [
        (compressed, ["a.weight_packed", "a.weight_scale", "a.weight_global_scale"], 4f32),
        (modelopt, ["a.weight", "a.weight_scale", "a.weight_scale_2"], 0.25),
        (mlx, ["a.weight", "a.scales", "a.global_scale"], 672.0),
    ] {
        // The codes are 1.5 and -6 in turn, and the scales are 1 and 448.
        let mut tensors = [
            (codes, "U8", &[1, 16][..], vec![0xf3; 16]),
            (scales, "F8_E4M3", &[1, 2], vec![0x38, 0x7e]),
            (factor, "F32", &[], stored.to_le_bytes().into()),
        ];
        let matrix = open(model(&config, &tensors).path()).unwrap().matrix("a.weight", 1, 32).unwrap();
        assert_eq!(values(&matrix, 0..1)[14..18], [0.375, -1.5, 168.0, -672.0], "{config}");

        tensors[2] = (factor, "F32", &[2], counting(2));
        assert_refused(model(&config, &tensors).path(), &[factor, "[2]"]);
        tensors[1] = (scales, "F8_E4M3", &[1, 3], vec![0; 3]);
        assert_refused(model(&config, &tensors).path(), &["[1, 3]", "not MXFP4 or NVFP4"]);
    }
}
