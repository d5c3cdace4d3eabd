//! Reads an appliance's configuration from its file, and writes it out again without its secrets.

use super::schema::{HostConfig, MASTER_KEY};
use super::{check, lines};
use crate::base::error::{Error, Result};
use crate::host::config::file::toml_text;

/// Replaces the credentials in a URL with a placeholder. Returns `None` if it has none.
fn hide_credentials(url: &str) -> Option<String> {
    let (scheme, rest) = url.split_once("://")?;
    let (_credentials, server) = rest.rsplit_once('@')?;
    Some(format!("{scheme}://{}@{server}", check::HIDDEN))
}

/// Tells whether a key of the table `supervisor` or `control` has a secret for its value.
fn is_secret(key: &str) -> bool {
    ["s3_secret_access_key", "join_token", "postgres_url", MASTER_KEY].contains(&key.replace('-', "_").as_str())
}

impl HostConfig {
    /// Reads and checks a file. An error gives the line, and quotes it unless it may hold a secret.
    pub fn parse(file: &[u8]) -> Result<Self> {
        let text = toml_text(file)?.trim_start_matches('\u{feff}');
        let refuse = |offset: Option<usize>, why: &str| Error::invalid(lines::explain(text, offset, why));
        let config: Self =
            toml::from_str(text).map_err(|error| refuse(error.span().map(|span| span.start), error.message()))?;
        check::all(&config).map_err(|fault| refuse(lines::offset_of(text, &fault.key), &fault.why))?;
        Ok(config)
    }

    fn has_setting(&self, name: &str) -> bool {
        self.supervisor.keys().any(|key| key.replace('-', "_") == name)
    }

    /// The keys that a file from an untrusted network may not set: secrets, ways to them, and wiping a disk.
    pub fn privileged_keys(&self) -> Vec<&'static str> {
        let keys = [
            ("ssh_authorized_keys", !self.ssh_authorized_keys.is_empty()),
            ("tls.key", self.tls.key.is_some()),
            ("network.proxy", self.network.proxy.as_deref().and_then(hide_credentials).is_some()),
            ("supervisor.s3_secret_access_key", self.has_setting("s3_secret_access_key")),
            ("supervisor.join_token", self.has_setting("join_token")),
            ("control", !self.control.is_empty()),
            ("install.wipe", self.install.as_ref().is_some_and(|install| install.wipe)),
            ("data.wipe", self.data.wipe),
        ];
        keys.into_iter().filter_map(|(key, is_set)| is_set.then_some(key)).collect()
    }

    /// The privileged keys by which someone could read or erase any of the machine's disks.
    pub fn keys_that_reach_disks(&self) -> Vec<&'static str> {
        let secrets = ["tls.key", "network.proxy", "supervisor.s3_secret_access_key", "control"];
        self.privileged_keys().into_iter().filter(|key| !secrets.contains(key)).collect()
    }

    /// Writes the configuration as TOML, with `HIDDEN` for each secret. Such a file is refused if it is given back.
    pub fn without_secrets(&self) -> Result<String> {
        let mut shown = self.clone();
        if shown.tls.key.is_some() {
            shown.tls.key = Some(check::HIDDEN.into());
        }
        if let Some(proxy) = self.network.proxy.as_deref().and_then(hide_credentials) {
            shown.network.proxy = Some(proxy);
        }
        for (_, secret) in shown.supervisor.iter_mut().chain(&mut shown.control).filter(|(key, _)| is_secret(key)) {
            *secret = check::HIDDEN.into();
        }
        toml::to_string(&shown).map_err(Error::internal)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const EXAMPLE: &str = include_str!("../../../../../examples/appliance.toml");

    fn refusal(text: &str) -> String {
        HostConfig::parse(text.as_bytes()).err().expect("it is refused").error
    }

    #[test]
    fn the_example_is_valid_however_an_editor_saves_it() {
        let plain = HostConfig::parse(EXAMPLE.as_bytes()).unwrap();
        assert!(plain == HostConfig::parse(format!("\u{feff}{}", EXAMPLE.replace('\n', "\r\n")).as_bytes()).unwrap());
        assert!(plain == HostConfig::parse(plain.without_secrets().unwrap().as_bytes()).unwrap());
    }

    #[test]
    fn a_fault_is_shown_with_its_line() {
        let link = "[[network.link]]\nports = ['a']\n";
        for (text, expected) in [
            ("\nhostnme = 'a'", "line 2 (hostnme = 'a'): unknown field `hostnme`"),
            ("hostname = 'a b'", "line 1 (hostname = 'a b'): `hostname`"),
            ("admin_key_sha256 = 'mf_secret'", "line 1: `admin_key_sha256` must be 64"),
            ("[install]\ndisk = {}", "line 2 (disk = {}): choose the disk"),
            ("[install]\ndisk.serial = 'a'\nreinstall = 'x'", "line 3 (reinstall = 'x'): `reinstall` erases"),
            ("[supervisor]\n\nqemu = 'sh'", "line 3 (qemu = 'sh'): the appliance sets `qemu`"),
            ("[supervisor]\nmax_bakes = 0", "line 2 (max_bakes = 0): `max_bakes` is 0"),
            ("[supervisor]\nmax_bake = 1", "line 2 (max_bake = 1): unknown key"),
            ("[network]\nca = '-----BEGIN PRIVATE KEY-----'", "line 2: `ca` holds a private key"),
            ("[network]\nntp = [\"a\\n[Service]\"]", "line 2"),
            (&format!("{link}{link}vlan = 5000"), "line 5 (vlan = 5000): `vlan` is 5000"),
            (&format!("{link}{link}"), "line 4 (ports = ['a']): an earlier link"),
            ("[[network.link]]\nports = ['a', 'b']", "line 2 (ports = ['a', 'b']): several ports need"),
        ] {
            assert!(refusal(text).starts_with(expected), "{}", refusal(text));
        }
    }

    #[test]
    fn no_error_and_no_listing_holds_a_secret() {
        for text in [
            "[tls]\nkey = 'hunter2'",
            "[network]\nproxy = 'ftp://u:hunter2@p'",
            "[tls]\nkey = \"\"\"\nhunter2",
            "tls = 'hunter2'",
            "[tls]\nkye = 'hunter2'",
        ] {
            assert!(!refusal(text).contains("hunter2"), "{}", refusal(text));
        }
        let config = HostConfig::parse(b"[network]\nproxy = 'http://u:hunter2@p:3128'").unwrap();
        assert_eq!(config.privileged_keys(), ["network.proxy"]);
        let shown = config.without_secrets().unwrap();
        assert!(!shown.contains("hunter2") && refusal(&shown).contains("secret"));
    }

    #[test]
    fn a_control_plane_needs_its_services_and_keys_and_shows_none_of_them() {
        let digits = "ab".repeat(32);
        let lines = [
            format!("admin_key_sha256 = '{}'", "cd".repeat(32)),
            "[control]".into(),
            format!("master_key = '{digits}'"),
            "postgres_url = 'postgresql://mayfly:hunter2@db/mayfly'".into(),
            "s3_url = 'https://s3/fleet'".into(),
        ];
        let whole = lines.join("\n");
        let config = HostConfig::parse(whole.as_bytes()).unwrap();
        assert_eq!(config.control_settings().unwrap().unwrap().listen.port(), 8443);
        assert_eq!(config.privileged_keys(), ["control"]);
        let shown = config.without_secrets().unwrap();
        assert!(!shown.contains("hunter2") && !shown.contains(&digits) && refusal(&shown).contains("secret"));

        for (left_out, cause) in [(0, "admin_key_sha256"), (2, "master_key"), (3, "postgres_url"), (4, "s3_url")] {
            let refused = refusal(&whole.replace(&lines[left_out], ""));
            assert!(refused.starts_with("line ") && refused.contains(cause), "{refused}");
        }
        assert!(refusal(&format!("{whole}\nlisten = '0.0.0.0:443'")).contains("a port of the supervisor's"));
        assert!(!refusal(&whole.replace(&digits, "hunter2")).contains("hunter2"));
    }

    proptest! {
        #[test]
        fn a_damaged_file_is_taken_or_refused_with_a_line(at in 0..EXAMPLE.len(), cut in 0..9usize, noise in "\\PC{0,4}") {
            let text = format!("{}{noise}{}", &EXAMPLE[..at], EXAMPLE.get(at + cut..).unwrap_or_default());
            if let Err(error) = HostConfig::parse(text.as_bytes()) {
                prop_assert!(error.error.starts_with("line "), "{error}");
            }
        }
    }
}
