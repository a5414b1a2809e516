//! The ways in which people write a name when they do not copy it. All are in lower case, and the whole name is first.

use dalsegno_hub::{ModelId, quant_of};

use super::{FoundModel, ModelSource};

pub(super) fn without_latest(name: &str) -> &str {
    name.strip_suffix(":latest").unwrap_or(name)
}

pub(super) fn without_tag(name: &str) -> &str {
    name.split(':').next().unwrap_or(name)
}

/// What somebody wrote, in the form that spellings have.
pub(super) fn typed(text: &str) -> String {
    let text = text.trim().to_lowercase();
    let text = without_latest(&text);
    let text = text.parse::<ModelId>().map_or_else(|_| text.into(), |id| id.to_string());
    text.strip_suffix(".gguf").unwrap_or(&text).into()
}

pub(super) fn of_name(name: &str) -> Vec<String> {
    vec![typed(name), without_tag(name).to_lowercase()]
}

pub(super) fn of_model(found: &FoundModel) -> Vec<String> {
    let (whole, path) = (typed(&found.located.name), &found.located.path);
    let is_gguf = path.extension().is_some_and(|extension| extension == "gguf");
    let stem = path.file_stem().filter(|_| is_gguf).map(|stem| stem.to_string_lossy().to_lowercase());
    let own_tag = whole.split_once(':').map(|(_, tag)| tag.to_owned());
    let (repository, has_short_form) = match found.source {
        // A model that has its folders in its name lost the bare one to another.
        ModelSource::Folder => return vec![whole.clone(), without_tag(&whole).into()],
        ModelSource::LmStudio => {
            let folders = path.iter().rev().skip(usize::from(is_gguf)).take(2);
            let folders = Vec::from_iter(folders.map(|folder| folder.to_string_lossy().to_lowercase()));
            (folders.into_iter().rev().collect::<Vec<_>>().join("/"), true)
        }
        ModelSource::Hub => (without_tag(&whole).into(), found.is_usual),
        ModelSource::Ollama | ModelSource::Named => (without_tag(&whole).into(), true),
    };
    // A file is also known by any end of its name, as `UD-Q4_K_XL` is.
    let ends = stem.iter().flat_map(|stem| stem.match_indices('-').map(|(at, _)| stem[at + 1..].to_owned()));
    let quant = stem.as_deref().and_then(quant_of).map(|quant| quant.to_lowercase());
    let tags = own_tag.into_iter().chain(quant).chain(stem.clone()).chain(ends).map(|tag| format!(":{tag}"));
    let tags = Vec::from_iter(tags.chain(has_short_form.then(String::new)));
    let bare = repository.rsplit('/').next().unwrap_or_default();
    let names = [&repository, bare, bare.trim_end_matches("-gguf")];
    let tagged = names.iter().flat_map(|name| tags.iter().map(move |tag| format!("{name}{tag}")));
    [whole.clone()].into_iter().chain(stem.clone()).chain(tagged).collect()
}
