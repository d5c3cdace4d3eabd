//! Reads the settings from a TOML file.

use std::collections::BTreeMap;

use clap::CommandFactory;

use crate::base::error::{Error, Result};
use crate::base::limits;
use crate::host::config::settings::Config;

pub const MAX_FILE_BYTES: usize = 1 << 20;

/// The refusal of a key that is not a setting.
pub(crate) const UNKNOWN_KEY: &str = "unknown key; `mayflyd serve --help` lists them";

/// Returns a configuration file's text, unless it is too long. TOML is always UTF-8, so UTF-16 is refused too.
pub(crate) fn toml_text(file: &[u8]) -> Result<&str> {
    limits::at_most("the configuration", file.len(), MAX_FILE_BYTES, "bytes")?;
    match str::from_utf8(file) {
        Ok(text) if !text.contains('\0') => Ok(text),
        _ => Err(Error::invalid("the file is not UTF-8 text: save it as UTF-8")),
    }
}

impl Config {
    /// Reads a TOML file, and lays `flags` over it. A key may be spelt with `-` or `_`.
    pub fn from_toml(file: &[u8], flags: toml::Table) -> Result<Self> {
        let mut table = read_settings(toml_text(file)?)?;
        table.extend(flags);
        let config: Self = table.try_into().map_err(Error::invalid)?;
        config.validate()?;
        Ok(config)
    }

    /// Whether there is a setting with this name, spelt with `_`.
    pub(crate) fn has_key(name: &str) -> bool {
        Self::command().get_arguments().any(|setting| setting.get_id() == name)
    }
}

/// Reads the file's keys, and spells each with `_`. Each is tried alone, so that an error can name it and its line.
fn read_settings(text: &str) -> Result<toml::Table> {
    let entries: BTreeMap<toml::Spanned<String>, toml::Value> = toml::from_str(text).map_err(Error::invalid)?;
    let mut table = toml::Table::new();
    for (key, value) in entries {
        let line = text[..key.span().start].matches('\n').count() + 1;
        let refuse = |why: &str| Error::invalid(format!("line {line}: `{}`: {why}", key.get_ref()));
        let name = key.get_ref().replace('-', "_");
        if !Config::has_key(&name) {
            return Err(refuse(UNKNOWN_KEY));
        }
        let alone = toml::Table::from_iter([(name.clone(), value.clone())]);
        if let Err(error) = alone.try_into::<Config>() {
            return Err(refuse(error.message()));
        }
        if table.insert(name, value).is_some() {
            return Err(refuse("the key is given twice"));
        }
    }
    Ok(table)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read(text: &str) -> Result<Config> {
        Config::from_toml(text.as_bytes(), toml::Table::new())
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let expected = Config { data_dir: "/srv/x".into(), memory_overcommit: 2.0, ..Config::default() };
        for text in [
            "data_dir = '/srv/x'\nmemory_overcommit = 2.0\n",
            "\u{feff}data-dir\t= \"/srv/x\" # here\r\n\r\nmemory-overcommit = 2",
        ] {
            assert_eq!(read(text).unwrap(), expected);
        }
    }

    #[test]
    fn the_flags_and_the_keys_of_the_file_are_the_same_set() {
        let fields = serde_json::to_value(Config::default()).unwrap();
        let fields = fields.as_object().unwrap();
        assert!(fields.keys().all(|name| Config::has_key(name)));
        assert_eq!(Config::command().get_arguments().count(), fields.len());
    }

    #[test]
    fn flags_win_over_the_file() {
        let flags = toml::Table::from_iter([("spare_slots".to_owned(), 3.into())]);
        let config = Config::from_toml(b"spare-slots = 1\nmax_bakes = 2", flags).unwrap();
        assert_eq!((config.spare_slots, config.max_bakes), (3, 2));
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, cause) in [
            ("\nlisten_on = 1", "line 2: `listen_on`: unknown key"),
            ("[supervisor]\nmax_bakes = 1", "line 1: `supervisor`: unknown key"),
            ("listen = 'everywhere'", "line 1: `listen`"),
            ("max_bakes = 1\nmax-bakes = 2", "given twice"),
            ("meter_seconds = 0", "`meter_seconds` is 0"),
            ("disk_overcommit = nan", "`disk_overcommit`"),
            ("slot_range = '10.0.0.0/8'", "`slot_range`"),
            ("dns = ['ns.example']", "ns.example"),
            ("a\x00=\x001\x00", "not UTF-8"),
        ] {
            let error = read(text).unwrap_err().error;
            assert!(error.contains(cause), "{error}");
        }
    }

    proptest! {
        #[test]
        fn any_text_is_read_or_refused_with_a_cause(text in "(max_bakes|dns|é|\u{feff}|[=\\[\\]'\".\n 0-9-]){0,12}") {
            if let Err(error) = read(&text) {
                prop_assert!(error.error.contains("line") || error.error.contains('`'), "{}", error);
            }
        }
    }
}
