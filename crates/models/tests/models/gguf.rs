//! What GGUF files become when they are opened. The references cover what llama.cpp's converter writes.

use dalsegno_checkpoint::Checkpoint;
use dalsegno_checkpoint::gguf::Value::{self, Float, Integer, Integers, Strings};
use serde_json::json;

use crate::files::{Gguf, assert_mentions, values};

impl Gguf {
    fn open(&self) -> Checkpoint {
        dalsegno_models::open(self.folder().path()).unwrap()
    }
}

#[test]
fn only_llamas_query_and_key_rows_are_put_back_in_order() {
    // Two heads of four rows, as the converter stores rows 0 to 7.
    let stored = [0.0, 2.0, 1.0, 3.0, 4.0, 6.0, 5.0, 7.0];
    let ordered = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0];
    for (architecture, expected) in [("llama", ordered), ("qwen2", stored)] {
        let file = Gguf::of(architecture).key(&format!("{architecture}.attention.key_length"), Integer(4));
        let file = file.floats("blk.0.attn_q.weight", &[8, 1], &stored).floats("blk.0.attn_k.bias", &[8], &stored);
        let checkpoint = file.floats("blk.0.attn_v.bias", &[8], &stored).open();

        let queries = checkpoint.matrix("model.layers.0.self_attn.q_proj.weight", 8, 1).unwrap();
        for (start, end) in (0..8).flat_map(|start| (start..=8).map(move |end| (start, end))) {
            assert_eq!(values(&queries, start..end), expected[start..end]);
        }
        assert_eq!(checkpoint.vector("model.layers.0.self_attn.k_proj.bias", 8).unwrap(), expected);
        assert_eq!(checkpoint.vector("model.layers.0.self_attn.v_proj.bias", 8).unwrap(), stored);
    }
}

#[test]
fn fused_queries_keys_and_values_are_parted_except_in_phi_and_in_delta_layers() {
    // Two query heads of four rows, and one for the keys and the values.
    let rows = Vec::from_iter((0..16u8).map(f32::from));
    let fused = |architecture: &str, output: &str| {
        let file = Gguf::of(architecture).key(&format!("{architecture}.attention.head_count"), Integer(2));
        let file = file.key(&format!("{architecture}.attention.head_count_kv"), Integers(vec![2, 1]));
        let file = file.key(&format!("{architecture}.attention.key_length"), Integer(4));
        let file = file.floats("blk.1.attn_qkv.weight", &[16, 1], &rows).floats("blk.1.attn_qkv.bias", &[16], &rows);
        file.floats(&format!("blk.1.{output}.weight"), &[1, 8], &rows[..8]).open()
    };
    let llama = fused("llama", "attn_output");
    for (part, expected) in
        [("q", &[0.0, 2.0, 1.0, 3.0, 4.0, 6.0, 5.0, 7.0][..]), ("k", &[8.0, 10.0, 9.0, 11.0]), ("v", &rows[12..])]
    {
        let (name, count) = (format!("model.layers.1.self_attn.{part}_proj"), expected.len());
        assert_eq!(values(&llama.matrix(&format!("{name}.weight"), count, 1).unwrap(), 0..count), expected);
        assert_eq!(llama.vector(&format!("{name}.bias"), count).unwrap(), expected);
    }
    assert_eq!(llama.config()["attention_bias"], true);
    assert_eq!(fused("phi3", "attn_output").rows("model.layers.1.self_attn.qkv_proj.weight"), Some(16));
    assert_eq!(fused("qwen35", "ssm_out").rows("model.layers.1.linear_attn.in_proj_qkv.weight"), Some(16));
}

#[test]
fn mixtral_is_refused_by_its_own_name() {
    let mixtral = Gguf::of("llama").key("llama.expert_count", Integer(8)).open();
    assert_mentions(dalsegno_models::plan(&mixtral).unwrap_err(), &["family `mixtral`"]);
}

#[test]
fn fp8_weights_take_the_scale_beside_them() {
    // The codes of 1.5 and -448, in rows that are a multiple of 16 but of no larger group.
    let file = |codes: [u8; 2]| {
        let file = Gguf::of("qwen2").tensor("blk.0.ffn_up.weight", &[1, 48], 43, &codes.repeat(24));
        let file = file.floats("blk.0.ffn_up.scale", &[1], &[0.25]).floats("blk.0.ffn_up.input_scale", &[1], &[3.0]);
        file.open().matrix("model.layers.0.mlp.up_proj.weight", 1, 48).unwrap()
    };
    assert_eq!(values(&file([0x3c, 0xfe]), 0..1), [0.375, -112.0].repeat(24));
    let error = file([0x3c, 0xff]).source.read(0..1, &mut Default::default()).unwrap_err();
    assert!(error.to_string().contains("not a number"), "{error}");
}

#[test]
fn rope_scaling_is_read_as_llama_cpp_reads_it() {
    let rope = |keys: &[(&str, Value)]| {
        let add = |file: Gguf, (key, value): &(&str, Value)| file.key(&format!("llama.rope.{key}"), value.clone());
        keys.iter().fold(Gguf::of("llama"), add).open().config()["rope_parameters"].clone()
    };
    assert_eq!(rope(&[("scale_linear", Float(4.0))]), json!({"rope_type": "linear", "factor": 4.0}));
    assert_eq!(rope(&[("scaling.factor", Float(0.0))])["rope_type"], "default");
    let none = [("scaling.type", Value::String("none".into())), ("scaling.factor", Float(4.0))];
    assert_eq!(rope(&none)["rope_type"], "default");
}

#[test]
fn stop_tokens_are_those_stated_and_those_known_by_name() {
    let tokens = ["a", "</s>", "<|im_start|>", "<|im_end|>", "<|endoftext|>", "<stated>", "<also>"];
    let file = Gguf::of("qwen2").key("tokenizer.ggml.tokens", Strings(tokens.map(String::from).into()));
    let file = file.key("tokenizer.ggml.token_type", Integers(vec![1, 1, 3, 3, 3, 3, 3]));
    let file = file.key("tokenizer.ggml.eos_token_id", Integer(5)).key("tokenizer.ggml.eot_token_id", Integer(6));
    let file = file.key("general.sampling.temp", Float(0.6)).key("general.sampling.top_k", Integer(20));
    let generation = file.open().generation().clone();
    assert_eq!(generation.stop_tokens, [3, 4, 5, 6]);
    assert_eq!((generation.temperature, generation.top_k, generation.top_p), (Some(0.6), Some(20), None));
}

#[test]
fn families_with_other_ends_of_turn_stop_at_just_their_own() {
    let tokens = ["<|end|>", "<|call|>", "<|return|>", "<|user|>", "<|observation|>", "<turn|>", "<|tool_response>"];
    for (architecture, expected) in [("llama", &[0][..]), ("gpt-oss", &[1, 2]), ("flint", &[3, 4]), ("gemma4", &[5, 6])]
    {
        let file = Gguf::of(architecture).key("tokenizer.ggml.tokens", Strings(tokens.map(String::from).into()));
        assert_eq!(file.open().generation().stop_tokens, expected, "{architecture}");
    }
}

#[test]
fn gemma_stops_at_its_end_of_text_even_if_that_is_typed_as_ordinary() {
    for architecture in ["gemma3", "gemma4"] {
        let file =
            Gguf::of(architecture).key("tokenizer.ggml.tokens", Strings(["a", "<eos>"].map(String::from).into()));
        let file = file.key("tokenizer.ggml.token_type", Integers(vec![1, 1]));
        assert_eq!(file.open().generation().stop_tokens, [1], "{architecture}");
    }
}

#[test]
fn suppressed_tokens_come_from_the_tokenizer_s_keys() {
    let file = Gguf::of("llama").key("tokenizer.ggml.suppress_tokens", Integers(vec![5, -1, 3]));
    assert_eq!(file.open().generation().suppress_tokens, [5, 3]);
}
