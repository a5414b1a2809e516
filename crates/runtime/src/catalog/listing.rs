//! From a name to a model and its profile. A name is `MODEL`, `ADAPTER` or `ALIAS`, perhaps with `:PROFILE`.
//!
//! A name that is [exact](Listing::find_exactly) means the same whatever else is listed. Any other is taken only while
//! one thing can be meant by it.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use dalsegno_hub::ModelId;

use super::{FoundModel, spellings};
use crate::settings::{AdapterSource, LoadSettings, ModelSettings, Profile, Settings};
use crate::{LoadError, LoadOptions, Located, LoraFolder, locate};

/// Names that an error offers.
const NEAREST: usize = 3;
const MOST_CANDIDATES: usize = 10;
/// Of a name that was asked for, only so much is compared or repeated.
const MAX_NAME_BYTES: usize = 300;

/// The models at one moment, and their further names.
pub struct Listing {
    /// The named ones come first.
    pub models: Vec<FoundModel>,
    /// Has the aliases, the profiles and each model's table.
    pub settings: Arc<Settings>,
    /// Each with its path and its base.
    adapters: BTreeMap<String, (PathBuf, usize)>,
    places: HashMap<String, usize>,
}

/// What a name stands for.
#[derive(Clone, Debug, Default)]
pub struct Resolved {
    /// Its place in [`Listing::models`].
    pub model: usize,
    /// The adapter that the name led through.
    pub adapter: Option<String>,
    /// The alias that it led through.
    pub alias: Option<String>,
    /// The first to have a value gives it.
    pub profiles: Vec<String>,
}

/// Why a name stands for nothing.
#[derive(Debug, thiserror::Error)]
pub enum NameError {
    /// Nothing is called so. With what is nearest.
    #[error("there is no model `{0}`; {1}")]
    Unknown(String, String),
    /// Several things are.
    #[error("`{0}` could be {1}; write one of those")]
    Ambiguous(String, String),
    /// It is an alias of this, which stands for nothing.
    #[error("`{0}` is an alias of `{1}`, but there is no such model or profile")]
    Dangling(String, String),
}

#[derive(Clone, Copy, PartialEq)]
enum Aliases {
    Followed,
    Ignored,
}

impl Listing {
    pub(crate) fn new(models: Vec<FoundModel>, settings: Arc<Settings>) -> Self {
        let mut places: HashMap<_, _> = models.iter().map(|found| found.located.name.clone()).zip(0..).collect();
        for (place, found) in models.iter().enumerate().filter(|(_, found)| found.is_usual) {
            let repository = spellings::without_tag(&found.located.name);
            if !settings.aliases.contains_key(repository) {
                places.entry(repository.into()).or_insert(place);
            }
        }
        Self { models, settings, adapters: BTreeMap::new(), places }
    }

    /// Those without a base that is listed are left out. Files are read only for one that names none.
    pub(crate) fn with_adapters(mut self, adapters: impl IntoIterator<Item = AdapterSource>) -> Self {
        for AdapterSource { name, path, model } in adapters {
            let base = match model {
                Some(model) => self.find(&model).ok().map(|resolved| resolved.model),
                None => LoraFolder::open(&path).ok().and_then(|folder| self.base_of(&folder).ok()?),
            };
            self.adapters.extend(base.map(|base| (name, (path, base))));
        }
        self
    }

    /// The first that an adapter fits of the models that its config names, and then of the named ones.
    pub(crate) fn base_of(&self, folder: &LoraFolder) -> Result<Option<usize>, LoadError> {
        let is_in_config = |place: usize| folder.names(&self.models[place].located.name);
        let mut candidates = Vec::from_iter(0..self.models.len());
        candidates.retain(|&place| is_in_config(place) || self.models[place].is_named || self.models.len() == 1);
        candidates.sort_by_key(|&place| (!is_in_config(place), !self.models[place].is_named));
        let mut first_refusal = None;
        for place in candidates {
            match folder.fit(&self.models[place].located) {
                Ok(_) => return Ok(Some(place)),
                Err(LoadError::Task(_)) => {}
                Err(error) => first_refusal = first_refusal.or(Some(error)),
            }
        }
        first_refusal.map_or(Ok(None), Err)
    }

    /// Those of the models, then of the adapters, and then of the aliases.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let others =
            self.adapters.keys().chain(self.settings.aliases.keys().filter(|it| !self.adapters.contains_key(*it)));
        let others = others.filter(|name| !self.places.contains_key(*name));
        self.models.iter().map(|found| &found.located.name).chain(others).map(String::as_str)
    }

    /// Takes a name as it is listed, with or without `:latest`, and a hub id in any of its forms.
    pub fn find_exactly(&self, name: &str) -> Option<Resolved> {
        self.exactly(name, Aliases::Followed)
    }

    /// Also forgives case, `.gguf`, and a missing owner, tag or quantization.
    pub fn find(&self, name: &str) -> Result<Resolved, NameError> {
        self.forgivingly(name, Aliases::Followed)
    }

    /// The same for what an alias may stand for, which is no alias.
    pub fn find_target(&self, name: &str) -> Result<Resolved, NameError> {
        self.forgivingly(name, Aliases::Ignored)
    }

    /// The alias that has this name, whether or not it stands for anything.
    pub fn alias_named(&self, name: &str) -> Option<&str> {
        let spellings = [name.into(), spellings::without_latest(name).into(), format!("{name}:latest")];
        let is_hidden = |name: &String| self.places.contains_key(name);
        let alias =
            spellings.iter().take_while(|it| !is_hidden(it)).find_map(|it| self.settings.aliases.get_key_value(it));
        alias.map(|(alias, _)| alias.as_str())
    }

    fn exactly(&self, name: &str, aliases: Aliases) -> Option<Resolved> {
        let whole = |name: &str| {
            // Ollama's clients add the tag, and the host of what they pulled. Users paste the address of its page.
            let bare = spellings::without_latest(name);
            let own = |name: &str| self.own(name, aliases);
            own(name)
                .or_else(|| own(bare))
                .or_else(|| own(&format!("{name}:latest")))
                .or_else(|| own(bare.strip_prefix("hf.co/")?))
                .or_else(|| own(&bare.parse::<ModelId>().ok()?.to_string()))
        };
        // A hub id may hold a colon too, so the whole name is tried first.
        whole(name).or_else(|| {
            let (name, profile) = self.split_profile(name)?;
            Some(whole(name)?.with_profile(profile))
        })
    }

    fn own(&self, name: &str, aliases: Aliases) -> Option<Resolved> {
        if let Some(&model) = self.places.get(name) {
            return Some(Resolved { model, ..Resolved::default() });
        }
        if let Some(&(_, model)) = self.adapters.get(name) {
            return Some(Resolved { model, adapter: Some(name.into()), ..Resolved::default() });
        }
        let target = self.settings.aliases.get(name).filter(|_| aliases == Aliases::Followed)?;
        Some(Resolved { alias: Some(name.into()), ..self.find_target(target).ok()? })
    }

    fn split_profile<'a>(&self, name: &'a str) -> Option<(&'a str, &'a str)> {
        let split = |name: &'a str| name.rsplit_once(':').filter(|(_, it)| self.settings.profile.contains_key(*it));
        split(name).or_else(|| split(spellings::without_latest(name)))
    }

    fn forgivingly(&self, name: &str, aliases: Aliases) -> Result<Resolved, NameError> {
        if let Some(resolved) = self.exactly(name, aliases) {
            return Ok(resolved);
        }
        if let Some(alias) = self.alias_named(name).filter(|_| aliases == Aliases::Followed) {
            return Err(NameError::Dangling(alias.into(), self.settings.aliases[alias].clone()));
        }
        let name = &name[..name.floor_char_boundary(MAX_NAME_BYTES)];
        let known = self.spellings(aliases);
        let readings = [(name, None)].into_iter().chain(self.split_profile(name).map(|(name, it)| (name, Some(it))));
        for (text, profile) in readings {
            let typed = spellings::typed(text);
            // A whole name wins over a part of another.
            for count in [1, usize::MAX] {
                let matching = known.iter().filter(|(_, all)| all.iter().take(count).any(|it| *it == typed));
                let mut found: Vec<_> =
                    matching.filter_map(|&(name, _)| Some((name, self.own(name, aliases)?))).collect();
                if found.len() > 1 {
                    let names = Vec::from_iter(found.iter().map(|&(name, _)| name).take(MOST_CANDIDATES));
                    return Err(NameError::Ambiguous(name.into(), enumerate(&names, "or")));
                }
                if let Some((_, resolved)) = found.pop() {
                    return Ok(profile.into_iter().fold(resolved, Resolved::with_profile));
                }
            }
        }
        Err(Self::unknown_among(name, &known))
    }

    fn spellings(&self, aliases: Aliases) -> Vec<(&str, Vec<String>)> {
        let models = self.models.iter().map(|found| (found.located.name.as_str(), spellings::of_model(found)));
        let others = self.names().skip(self.models.len());
        let others = others.filter(|name| aliases == Aliases::Followed || self.adapters.contains_key(*name));
        models.chain(others.map(|name| (name, spellings::of_name(name)))).collect()
    }

    /// Says that nothing has this name, and what is nearest.
    pub fn unknown(&self, name: &str) -> NameError {
        Self::unknown_among(&name[..name.floor_char_boundary(MAX_NAME_BYTES)], &self.spellings(Aliases::Followed))
    }

    fn unknown_among(name: &str, known: &[(&str, Vec<String>)]) -> NameError {
        let typed = spellings::typed(name);
        let likeness = |all: &[String]| all.iter().map(|it| strsim::jaro_winkler(&typed, it)).fold(0.0, f64::max);
        let mut ranked = Vec::from_iter(known.iter().map(|(name, all)| (likeness(all), *name)));
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        let nearest = Vec::from_iter(ranked.iter().map(|&(_, name)| name).take(NEAREST));
        let advice = match nearest[..] {
            [] => "there are none yet, and `dalsegno pull org/repo` gets one".into(),
            [only] => format!("the nearest is `{only}`"),
            _ => format!("the nearest are {}", enumerate(&nearest, "and")),
        };
        NameError::Unknown(name.into(), advice)
    }

    /// As lists show it: the alias, or else the adapter's or the model's own name.
    pub fn name_of<'a>(&'a self, resolved: &'a Resolved) -> &'a str {
        resolved.alias.as_ref().or(resolved.adapter.as_ref()).unwrap_or(&self.models[resolved.model].located.name)
    }

    /// The table of the model that has this name.
    pub fn table(&self, name: &str) -> ModelSettings {
        self.settings.model.get(name).cloned().unwrap_or_default()
    }

    /// What the profiles in a name say, without the model's own.
    pub fn chosen_profile(&self, resolved: &Resolved) -> Profile {
        let lora = resolved.adapter.as_ref().map(|name| self.adapters[name].0.clone());
        let profiles = resolved.profiles.iter().map(|name| &self.settings.profile[name]);
        profiles.fold(Profile { lora, ..Profile::default() }, Profile::or)
    }

    /// That, over the model's table, over its Modelfile.
    pub fn profile(&self, resolved: &Resolved) -> Profile {
        let found = &self.models[resolved.model];
        self.chosen_profile(resolved).or(&self.table(&found.located.name).profile()).or(&found.modelfile.profile)
    }

    /// How a model is loaded under `settings`, where others are under `options`. A draft model is never downloaded.
    pub fn load_options(
        &self,
        found: &FoundModel,
        settings: &LoadSettings,
        options: &LoadOptions,
    ) -> Result<LoadOptions, LoadError> {
        settings.apply(&found.usual_options(options), |draft| self.locate(draft))
    }

    fn locate(&self, model: &Path) -> Result<Located, NameError> {
        let listed = || Ok(self.models[self.find(&model.to_string_lossy())?.model].located.clone());
        locate(model, |_| Err("")).or_else(|_| listed())
    }
}

impl Resolved {
    fn with_profile(mut self, profile: &str) -> Self {
        self.profiles.insert(0, profile.into());
        self
    }
}

/// Writes `a`, `b` and `c`.
fn enumerate(names: &[&str], conjunction: &str) -> String {
    let (last, others) = names.split_last().unwrap_or((&"", &[]));
    format!("`{}` {conjunction} `{last}`", others.join("`, `"))
}
