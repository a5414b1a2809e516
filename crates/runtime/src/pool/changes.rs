//! What an admin can change: a model's table, aliases, profiles, and which models there are. Every call blocks.
//!
//! A change is checked, then written to the settings, and only then in force. One that returns has reached the disk.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::{ModelPool, PoolError};
use crate::catalog::{FoundModel, Listing};
use crate::settings::{InvalidSetting, ModelSettings, Profile, Settings, SettingsDraft, expand_home, read_value};
use crate::{Fit, LoraFolder, Removal};

const MAX_NAME_BYTES: usize = 200;
/// A shorter context holds no conversation, and was likelier meant in thousands.
const LEAST_CONTEXT: usize = 64;

impl ModelPool {
    pub(super) fn change(
        &self,
        change: impl FnMut(&Settings, &mut SettingsDraft) -> Result<(), PoolError>,
    ) -> Result<(), PoolError> {
        self.file.change(change)?;
        self.rescan();
        Ok(())
    }

    /// Replaces some keys of a model's table. It gives the model's own name, and the table as it was.
    ///
    /// How the model is loaded changes at its next load, and a pin holds from its next request.
    pub fn configure(&self, model: &str, keys: &Map<String, Value>) -> Result<(String, ModelSettings), PoolError> {
        let listing = &self.rescan().listing;
        let found = &listing.models[listing.find(model)?.model];
        let (name, mut old) = (&found.located.name, ModelSettings::default());
        self.change(|settings, draft| {
            old = settings.model.get(name).cloned().unwrap_or_default();
            let new: ModelSettings = with_keys(&old, keys)?;
            self.check_profile(&old.profile(), &new.profile(), Some((listing, found)))?;
            draft.update(&["model", name], &old, &new);
            Ok(())
        })?;
        Ok((name.clone(), old))
    }

    /// Puts back a table that [`Self::configure`] gave.
    pub fn restore(&self, name: &str, table: &ModelSettings) -> Result<(), PoolError> {
        self.change(|settings, draft| {
            draft.update(&["model", name], &settings.model.get(name), table);
            Ok(())
        })
    }

    /// Makes or moves an alias, and gives its name and what it stands for.
    pub fn set_alias(&self, name: &str, model: &str) -> Result<(String, String), PoolError> {
        let listing = &self.rescan().listing;
        let (alias, resolved) = (free_alias(listing, name)?, listing.find_target(model)?);
        let base = listing.name_of(&resolved).to_owned();
        let target = resolved.profiles.iter().fold(base, |name, profile| format!("{name}:{profile}"));
        self.change(|settings, draft| {
            draft.update(&["aliases", &alias], &settings.aliases.get(&alias), &target);
            Ok(())
        })?;
        Ok((alias, target))
    }

    /// Removes an alias, and the profile that `/api/create` made for it.
    pub fn remove_alias(&self, name: &str) -> Result<(), PoolError> {
        let listing = &self.rescan().listing;
        let alias = listing.settings.aliases.contains_key(name).then_some(name).or_else(|| listing.alias_named(name));
        let alias = alias.ok_or_else(|| PoolError::UnknownSetting("alias", name.into()))?;
        self.remove(&Removal::Alias(alias.into())).map(drop)
    }

    /// Makes a profile, or replaces some of its keys.
    pub fn set_profile(&self, name: &str, keys: &Map<String, Value>) -> Result<Profile, PoolError> {
        check_name("name", name)?;
        if name.contains(':') || name == "latest" {
            return Err(PoolError::Invalid("name".into(), "cannot hold a colon or be `latest`".into()));
        }
        let mut new = Profile::default();
        self.change(|settings, draft| {
            let old = settings.profile.get(name).cloned().unwrap_or_default();
            new = with_keys(&old, keys)?;
            self.check_profile(&old, &new, None)?;
            write_profile(settings, draft, name, &new);
            Ok(())
        })?;
        Ok(new)
    }

    /// Refuses one that an alias has.
    pub fn remove_profile(&self, name: &str) -> Result<(), PoolError> {
        self.change(|settings, draft| {
            if !settings.profile.contains_key(name) {
                return Err(PoolError::UnknownSetting("profile", name.into()));
            }
            if let Some((alias, _)) = settings.aliases.iter().find(|(_, target)| target.ends_with(&format!(":{name}")))
            {
                return Err(PoolError::InUse(format!("the alias `{alias}` has this profile; remove that first")));
            }
            draft.remove(&["profile", name]);
            Ok(())
        })
    }

    /// What it would mean to remove `name`, and the aliases that would then stand for nothing.
    pub fn removal(&self, name: &str) -> Result<(Removal, Vec<String>), PoolError> {
        let snapshot = self.rescan();
        let libraries = super::lock(&self.scanner).catalog.libraries.clone();
        let removal = Removal::find(&snapshot.listing, &libraries, name)?;
        let aliases = removal.dependent_aliases(&snapshot.listing);
        Ok((removal, aliases))
    }

    /// Refuses a model that is loaded. Returns the bytes that were freed.
    pub fn remove(&self, removal: &Removal) -> Result<u64, PoolError> {
        self.check_unloaded(removal)?;
        let snapshot = self.snapshot();
        let freed = removal.run(&snapshot.listing, self.options.load.cache.dir.as_deref());
        let is_gone = |path: &std::path::Path| !path.exists() && !matches!(removal, Removal::Alias(_));
        super::lock(&self.scanner).catalog.named.retain(|located| !is_gone(&located.path));
        self.rescan();
        Ok(freed?)
    }

    pub(super) fn check_unloaded(&self, removal: &Removal) -> Result<(), PoolError> {
        match self.residents().iter().find(|served| removal.takes(&served.found)) {
            Some(served) => Err(PoolError::InUse(format!("{} is loaded; unload it first", served.name))),
            None => Ok(()),
        }
    }

    /// Refuses what is new in a profile, if it would fail every request. With a model, it is tried on its headers.
    pub(super) fn check_profile(
        &self,
        old: &Profile,
        new: &Profile,
        model: Option<(&Listing, &FoundModel)>,
    ) -> Result<(), InvalidSetting> {
        let invalid =
            |key: &str, problem: &dyn ToString| InvalidSetting { key: key.into(), problem: problem.to_string() };
        new.check_stop().map_err(|problem| invalid("stop", &problem))?;
        let (load, context) =
            (new.load_settings(), new.context.filter(|_| new.context != old.context).map(|it| it.get()));
        if let Some(tokens) = context.filter(|&tokens| tokens < LEAST_CONTEXT) {
            return Err(invalid(
                "context",
                &format!("write at least {LEAST_CONTEXT} tokens, or \"{tokens}k\" for {}", tokens << 10),
            ));
        }
        if new.chat_template != old.chat_template {
            let template = load.template().map_err(|error| invalid("chat_template", &error))?;
            template.unwrap_or_default().check().map_err(|error| invalid("chat_template", &error))?;
        }
        let Some((listing, found)) = model else { return Ok(()) };
        if let Some(path) = new.lora.as_ref().filter(|_| new.lora != old.lora) {
            let fitted = LoraFolder::open(&expand_home(path)).and_then(|it| it.fit(&found.located).map(drop));
            fitted.map_err(|error| invalid("lora", &error))?;
        }
        let options = || listing.load_options(found, &load, &self.options.load);
        if new.draft != old.draft && new.draft.is_some() {
            options()
                .and_then(|options| options.draft.check(&found.located))
                .map_err(|error| invalid("draft", &error))?;
        }
        if let Some(tokens) = context
            && let Ok(fit) = options().and_then(|options| Fit::new(&found.located, &options, &self.machine))
            && fit.full_context < tokens
        {
            return Err(invalid("context", &format!("write at most {}, which is the model's own", fit.full_context)));
        }
        Ok(())
    }
}

pub(super) fn check_name(field: &str, name: &str) -> Result<(), PoolError> {
    if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(char::is_control) || name.trim() != name {
        let problem =
            format!("must have 1 to {MAX_NAME_BYTES} bytes, no control character, and no space at either end");
        return Err(PoolError::Invalid(field.into(), problem));
    }
    Ok(())
}

/// The key of an alias that is to have this name. No model or adapter may have it.
pub(super) fn free_alias(listing: &Listing, name: &str) -> Result<String, PoolError> {
    let bare = name.strip_suffix(":latest").unwrap_or(name);
    check_name("name", bare)?;
    match (listing.alias_named(name), listing.find_exactly(name)) {
        (Some(alias), _) => Ok(alias.into()),
        (None, Some(resolved)) if resolved.profiles.is_empty() => Err(PoolError::NameTaken(name.into())),
        (None, _) => Ok(bare.into()),
    }
}

pub(super) fn write_profile(settings: &Settings, draft: &mut SettingsDraft, name: &str, profile: &Profile) {
    draft.update(&["profile", name], &settings.profile.get(name), profile);
    // One that is written as dotted keys would go with the last of them.
    draft.ensure_table(&["profile", name]);
}

fn with_keys<T: Serialize + DeserializeOwned>(old: &T, keys: &Map<String, Value>) -> Result<T, InvalidSetting> {
    let mut all = json!(old);
    keys.iter().for_each(|(key, value)| all[key.replace('-', "_")] = value.clone());
    read_value(all)
}
