//! Folders as transformers and MLX save them: `config.json` beside one or more safetensors files.

mod deepseek;
mod fp4;
mod fp8;
mod header;
mod mlx;
mod quantization;
mod text_model;

use std::path::Path;

use crate::checkpoint::Origin;
use crate::experts::{Stacking, unstack};
use crate::file::ModelFile;
use crate::folder::Shards;
use crate::tensor::Tensors;
use crate::{Checkpoint, Config, Error, Generation, read_json};

pub(crate) use header::read as read_header;
use quantization::Method;
pub(crate) use quantization::is_mlx;
pub(crate) use text_model::name as text_name;

pub(crate) fn open(folder: &Path, shards: &Shards) -> Result<Checkpoint, Error> {
    let config_path = folder.join("config.json");
    let config = read_json(&config_path)?;
    let quantization = Method::of(&config_path, &config)?;

    let mut tensors = Tensors::new();
    for shard in &shards.names {
        let file = ModelFile::open(&folder.join(shard))?;
        for (name, tensor) in read_header(&file)? {
            // Of two copies, the index says which one counts.
            match (tensors.contains_key(&name), shards.index.get(&name)) {
                (true, None) => return Err(file.damaged(format!("another shard also holds tensor `{name}`"))),
                (true, Some(listed)) if listed != shard => {}
                _ => drop(tensors.insert(name, tensor)),
            }
        }
    }
    quantization.join(&config_path, &mut tensors)?;
    let mut generation = generation(&config_path, &config)?;
    let config = text_model::config(config);
    let tensors = text_model::tensors(folder, &config, tensors)?;
    let (config, tensors) = text_model::clothe(folder, config, tensors);
    let is_gpt_oss = config.get("model_type").is_some_and(|family| family == "gpt_oss");
    let tensors = unstack(folder, tensors, if is_gpt_oss { Stacking::Alternating } else { Stacking::Halves })?;
    generation.add_stop_tokens(&config_path, &config)?;
    Ok(Checkpoint { origin: Origin::Folder(folder.into()), config, generation, tensors })
}

/// Sampling defaults come from the generation config, or from the config if there is none. Both give stop tokens.
fn generation(config_path: &Path, config: &Config) -> Result<Generation, Error> {
    let path = config_path.with_file_name("generation_config.json");
    if !path.exists() && !path.is_symlink() {
        return Generation::read(config_path, config);
    }
    let mut generation = Generation::read(&path, &read_json(&path)?)?;
    generation.add_stop_tokens(config_path, config)?;
    Ok(generation)
}
