//! The configurations that a host has taken. They are kept on the data partition, and reach a new one by way of the ESP.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::config::settings::Settings;
use crate::disk::{data, esp};
use crate::system::{files, state};

const FILE: &str = "config.json";
const KEPT_VERSIONS: usize = 4;

#[derive(Clone, Serialize, Deserialize)]
struct Version {
    text: String,
    source: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct History {
    format: u32,
    /// The configurations, newest first. After a rollback, the newest may have keys that this version lacks.
    versions: Vec<Version>,
    /// The digest of what each source last offered. The same again is no news, so a later change from elsewhere stays.
    offered: BTreeMap<String, String>,
    /// An unsigned file from the network named an admin key. Whoever holds that gets no more than the file could ask.
    pub is_unvouched: bool,
}

impl Default for History {
    fn default() -> Self {
        Self { format: 1, versions: Vec::new(), offered: BTreeMap::new(), is_unvouched: false }
    }
}

fn digest(settings: &Settings) -> String {
    hex::encode(Sha256::digest(&settings.text))
}

fn source(settings: &Settings) -> String {
    settings.source.clone().unwrap_or_default()
}

impl History {
    fn parse(text: Option<String>) -> Result<Option<Self>> {
        text.map(|text| serde_json::from_str(&text).ok().context("the stored configuration is damaged")).transpose()
    }

    pub fn stored() -> Result<Option<Self>> {
        Self::parse(files::read(data::kept(FILE))?)
    }

    pub fn handed_over(esp: &str) -> Result<Option<Self>> {
        Self::parse(esp::reading(esp, |esp| files::read(esp.0.join(esp::HANDOVER)))?)
    }

    pub fn to_text(&self) -> Result<String> {
        Ok(serde_json::to_string(self)?)
    }

    /// Writes nothing unless there is a change, so that a full disk stops no boot.
    pub fn store(&self) -> Result<()> {
        files::set(data::kept(FILE), Some(&self.to_text()?), 0o600)?;
        Ok(())
    }

    pub fn hand_over(&self, esp: &str) -> Result<()> {
        esp::writing(esp, |esp| files::write(esp.0.join(esp::HANDOVER), &self.to_text()?))
    }

    pub fn newest_text(&self) -> Option<&str> {
        self.versions.first().map(|version| &*version.text)
    }

    /// The newest that this version can read.
    pub fn settings(&self) -> Settings {
        self.versions.iter().find_map(|Version { text, source }| Settings::parse(text, source).ok()).unwrap_or_default()
    }

    pub fn report_if_unreadable(&self) -> Result<()> {
        let error = self.newest_text().and_then(|text| Settings::parse(text, "").err());
        error.map_or(Ok(()), |error| {
            state::problem(anyhow!("this version cannot use the latest configuration: {error}"))
        })
    }

    pub fn was_offered(&self, settings: &Settings) -> bool {
        self.offered.get(&source(settings)) == Some(&digest(settings))
    }

    pub fn push(&mut self, settings: &Settings) {
        self.versions.retain(|version| version.text != settings.text);
        self.versions.insert(0, Version { text: settings.text.clone(), source: source(settings) });
        self.versions.truncate(KEPT_VERSIONS);
    }

    pub fn push_offer(&mut self, settings: &Settings) {
        self.push(settings);
        self.offered.insert(source(settings), digest(settings));
    }

    /// Forgets all but one configuration, since a new data partition should not hold old secrets.
    pub fn start_afresh(&mut self, settings: &Settings) {
        self.versions.clear();
        self.push(settings);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(name: &str, source: &str) -> Settings {
        Settings::parse(&format!("hostname = '{name}'"), source).unwrap()
    }

    #[test]
    fn an_offer_is_news_only_when_its_own_source_has_changed() {
        let mut history = History::default();
        history.push_offer(&named("wrong", "disk"));
        history.push_offer(&named("mended", "drive"));
        history.start_afresh(&named("reset", "API"));
        assert!(history.was_offered(&named("wrong", "disk")) && history.was_offered(&named("mended", "drive")));
        history.push_offer(&named("other", "drive"));
        assert!(!history.was_offered(&named("mended", "drive")));
    }

    #[test]
    fn a_later_versions_configuration_is_kept_and_passed_over() {
        let mut history = History::default();
        history.push(&named("old", "API"));
        history.push(&Settings { text: "key_of_a_later_version = 1".into(), ..named("new", "API") });
        let history = History::parse(Some(history.to_text().unwrap())).unwrap().unwrap();
        assert_eq!(history.settings().config.hostname.unwrap(), "old");
        assert!(history.newest_text().unwrap().contains("later"));
    }
}
