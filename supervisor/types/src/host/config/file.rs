//! Reads the settings from a TOML file.

use std::collections::BTreeMap;

use crate::base::error::{Error, Result};
use crate::base::limits;
use crate::host::config::settings::Config;

pub const MAX_FILE_BYTES: usize = 1 << 20;

/// A configuration file's text, if it is text and not too long.
pub(crate) fn text_of(file: &[u8]) -> Result<&str> {
    limits::at_most("the configuration", file.len(), MAX_FILE_BYTES, "bytes")?;
    let text = str::from_utf8(file).ok().filter(|text| !text.contains('\0'));
    text.ok_or_else(|| Error::invalid("the file is not UTF-8 text: save it as UTF-8"))
}

impl Config {
    /// Reads a TOML file, and lays `flags` over it. A key may be spelt with `-` or `_`.
    pub fn from_toml(file: &[u8], flags: toml::Table) -> Result<Self> {
        let text = text_of(file)?;
        let entries: BTreeMap<toml::Spanned<String>, toml::Value> = toml::from_str(text).map_err(Error::invalid)?;
        let mut table = toml::Table::new();
        for (key, value) in entries {
            let line = text[..key.span().start].matches('\n').count() + 1;
            let refuse = |why: &str| Error::invalid(format!("line {line}: `{}`: {why}", key.get_ref()));
            let name = key.get_ref().replace('-', "_");
            // Tried alone, so that the error can name the key and its line.
            if let Err(error) = toml::Table::from_iter([(name.clone(), value.clone())]).try_into::<Self>() {
                let unknown = error.message().starts_with("unknown field");
                return Err(refuse(if unknown {
                    "unknown key; `mayflyd serve --help` lists them"
                } else {
                    error.message()
                }));
            }
            if table.insert(name, value).is_some() {
                return Err(refuse("the key is given twice"));
            }
        }
        table.extend(flags);
        let config: Self = table.try_into().map_err(Error::invalid)?;
        config.validate()?;
        Ok(config)
    }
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
