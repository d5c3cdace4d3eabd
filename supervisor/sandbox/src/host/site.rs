//! A private datacenter's certificate authority, DNS search list, proxy and registries, as guests get them.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use mayfly_types::config::Config;

/// It goes to the guest as one argument.
const MAX_AUTHORITIES_BYTES: usize = 120 * 1024;
const BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
const PROXY_VARIABLES: &str = "http_proxy https_proxy no_proxy HTTP_PROXY HTTPS_PROXY NO_PROXY";

/// Takes the authorities, the search list, the variables that sudo should keep, and the registries. Each may be empty.
const SETUP: &str = r#"set -e
if [ -n "$1" ]; then
  mkdir -p /usr/local/share/ca-certificates /etc/ssl/certs
  printf '%s\n' "$1" | tee /usr/local/share/ca-certificates/site.crt >>/etc/ssl/certs/ca-certificates.crt
fi
[ -z "$2" ] || echo "search $2" >>/etc/resolv.conf
[ -z "$3" ] || [ ! -d /etc/sudoers.d ] || echo "Defaults env_keep += \"$3\"" >/etc/sudoers.d/site
[ -z "$4" ] || [ ! -d /etc/containers/registries.conf.d ] || echo "$4" >/etc/containers/registries.conf.d/50-site.conf"#;

pub struct Site {
    /// A command that each bake runs, so that no create has to.
    pub setup: Vec<String>,
    /// Under each sandbox's own.
    pub env: BTreeMap<String, String>,
}

/// The certificates of `ca_file` alone: the file may hold a private key beside them.
pub fn authorities(config: &Config) -> Result<Option<String>> {
    const END: &str = "-----END CERTIFICATE-----";
    let Some(path) = &config.ca_file else { return Ok(None) };
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read `ca_file` {path:?} as PEM"))?;
    let blocks = text.split_inclusive(END).filter(|block| block.ends_with(END));
    let blocks: Vec<_> =
        blocks.filter_map(|block| Some(&block[block.rfind("-----BEGIN CERTIFICATE-----")?..])).collect();
    let pem = blocks.join("\n").replace('\r', "");
    ensure!(
        pem.len() <= MAX_AUTHORITIES_BYTES,
        "`ca_file` has over {MAX_AUTHORITIES_BYTES} bytes of certificates: give only your own"
    );
    Ok(Some(pem))
}

/// As containers-registries.conf has them.
fn registries(config: &Config) -> Result<String> {
    let table = |name: &str, place: &str| {
        let is_insecure =
            config.insecure_registry.iter().any(|host| format!("{place}/").starts_with(&format!("{host}/")));
        format!("[[{name}]]\nlocation = {place:?}\ninsecure = {is_insecure}\n")
    };
    let entry = |(registry, mirrors): (&str, Vec<&str>)| {
        mirrors.into_iter().fold(table("registry", registry), |text, mirror| text + &table("registry.mirror", mirror))
    };
    Ok(config.registries()?.into_iter().map(entry).collect())
}

impl Site {
    pub fn new(config: &Config, authorities: Option<String>, proxy: Option<String>) -> Result<Self> {
        let mut env = BTreeMap::new();
        if authorities.is_some() {
            // These programs carry bundles of their own.
            let names = ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_CERT", "NODE_EXTRA_CA_CERTS"];
            env.extend(names.map(|name| (name.to_owned(), BUNDLE.to_owned())));
        }
        if let Some(proxy) = &proxy {
            let exempt = [
                vec!["localhost".into(), "127.0.0.1".into(), mayfly_protocol::GATEWAY_ADDRESS.to_string()],
                config.no_proxy.clone(),
            ]
            .concat()
            .join(",");
            let value = |name: &str| if name.eq_ignore_ascii_case("no_proxy") { exempt.clone() } else { proxy.clone() };
            env.extend(PROXY_VARIABLES.split(' ').map(|name| (name.to_owned(), value(name))));
        }
        let kept = if proxy.is_some() { PROXY_VARIABLES } else { "" };
        let setup = [
            "sh",
            "-c",
            SETUP,
            "setup",
            &authorities.unwrap_or_default(),
            &config.dns_search.join(" "),
            kept,
            &registries(config)?,
        ];
        Ok(Self { setup: setup.map(str::to_owned).into(), env })
    }
}
