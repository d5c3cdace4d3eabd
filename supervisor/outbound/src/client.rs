//! Decides which addresses may be dialled, and makes HTTP clients that dial only those.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use ipnet::IpNet;
use mayfly_types::config::Config;
use mayfly_types::tls::{certificates, crypto};
use mayfly_types::{Error, Result, is_public};
use reqwest::redirect::Policy;
use reqwest::{Client, ClientBuilder, Proxy, Url};

use crate::lookup::{Lookup, Resolver, own_addresses};
use crate::request::Request;

/// The time for a whole call, up to its status.
pub const TIMEOUT: Duration = Duration::from_secs(10);
/// How long a server may be silent while it sends something long.
const READ_TIMEOUT: Duration = Duration::from_secs(600);

/// Why a user's URL could not be reached.
#[derive(Debug, thiserror::Error)]
pub enum CallError {
    /// The server's addresses did not pass the check. The error has a code, and is fit to show to the caller.
    #[error(transparent)]
    Refused(#[from] Error),
    /// Any other failure, such as a name that does not resolve.
    #[error(transparent)]
    Failed(#[from] anyhow::Error),
}

pub struct Outbound {
    /// The private ranges that the operator has opened.
    allowed: Vec<IpNet>,
    proxy: Option<Url>,
    no_proxy: Vec<String>,
    tls: rustls::ClientConfig,
    lookup: Arc<dyn Lookup>,
}

impl Outbound {
    /// `authorities` is PEM to trust beside the system's certificates.
    pub fn new(config: &Config, authorities: Option<&str>, lookup: Arc<dyn Lookup>) -> anyhow::Result<Self> {
        let tls = tls_config(authorities)?;
        let proxy = config.proxy.as_deref().map(parse_proxy).transpose()?;
        Ok(Self { allowed: config.allow_outbound.clone(), proxy, no_proxy: config.no_proxy.clone(), tls, lookup })
    }

    /// Gives the proxy's URL without its credentials, which must not enter a guest.
    pub fn proxy_for_guests(&self) -> Option<String> {
        let proxy = self.proxy.as_ref()?;
        // The port is always given, because curl would take 1080 for none.
        Some(format!("{}://{}:{}", proxy.scheme(), proxy.host_str()?, proxy.port_or_known_default()?))
    }

    fn proxy_for(&self, url: &Url) -> Option<&Url> {
        let is_exempt = self.no_proxy.iter().any(|entry| no_proxy_matches(entry, host(url)));
        if is_exempt { None } else { self.proxy.as_ref() }
    }

    fn client_builder(&self) -> ClientBuilder {
        let builder = Client::builder().tls_backend_preconfigured(self.tls.clone());
        builder.no_proxy().redirect(Policy::none()).user_agent("mayfly")
    }

    /// Begins a client for a server that the operator configured. Such a server may have any address.
    pub fn for_operator(&self, server: &str) -> anyhow::Result<ClientBuilder> {
        let mut builder = self.client_builder().dns_resolver(Resolver(self.lookup.clone()));
        if let Some(proxy) = self.proxy_for(&Url::parse(server)?) {
            builder = builder.proxy(Proxy::all(proxy.clone())?);
        }
        Ok(builder)
    }

    async fn resolve(&self, url: &Url) -> anyhow::Result<Vec<IpAddr>> {
        let name = host(url);
        // The system may add ::1, which an operator who opened 127.0.0.0/8 has not thought of.
        if name == "localhost" {
            return Ok(vec![Ipv4Addr::LOCALHOST.into()]);
        }
        if let Ok(address) = name.parse() {
            return Ok(vec![address]);
        }
        let found = self.lookup.addresses(name).await.with_context(|| format!("cannot resolve {name}"))?;
        ensure!(!found.is_empty(), "{name} has no address");
        Ok(found)
    }

    /// Refuses a server unless all its addresses are open, since a proxy would choose among them for itself. This host's
    /// own addresses count as private.
    fn check_addresses(&self, url: &Url, addresses: &[IpAddr]) -> Result<()> {
        let own = own_addresses().map_err(Error::internal)?;
        for address in addresses.iter().map(IpAddr::to_canonical) {
            let is_outside = is_public(address) && !own.contains(&address);
            let is_opened = self.allowed.iter().any(|range| range.contains(&address));
            if !is_outside && !is_opened {
                let why = "has a private address, which the operator has not opened with `allow_outbound`";
                return Err(Error::invalid(format!("{} {why}", host(url))));
            }
        }
        Ok(())
    }

    /// Refuses early what could not be sent now. A name that does not resolve yet passes, since it may do so later.
    pub async fn check(&self, request: &Request) -> Result<()> {
        match tokio::time::timeout(TIMEOUT, self.resolve(&request.url)).await {
            Ok(Ok(addresses)) => self.check_addresses(&request.url, &addresses),
            Ok(Err(_)) | Err(_) => Ok(()),
        }
    }

    /// Makes a call, and gives the status of its answer. The body is never read.
    pub async fn send(&self, request: Request) -> anyhow::Result<u16> {
        let in_time = tokio::time::timeout(TIMEOUT, self.exchange(request)).await;
        in_time.map_err(|_| anyhow!("no answer came within {TIMEOUT:?}"))?
    }

    /// Makes a client that dials only the checked addresses of this URL's server. It is for no other server.
    pub async fn checked_client(&self, url: &Url) -> Result<Client, CallError> {
        let resolved = self.resolve(url).await;
        let Some(proxy) = self.proxy_for(url) else {
            let addresses = resolved?;
            self.check_addresses(url, &addresses)?;
            return Ok(build_pinned(self.client_builder(), url, &addresses)?);
        };
        // Behind a proxy, outside names often resolve only there. Then the proxy's own policy is the one that holds.
        if let Ok(addresses) = resolved {
            self.check_addresses(url, &addresses)?;
        }
        let through_proxy = Proxy::all(proxy.clone()).map_err(anyhow::Error::from)?;
        let proxy_addresses = self.resolve(proxy).await?;
        Ok(build_pinned(self.client_builder().proxy(through_proxy), proxy, &proxy_addresses)?)
    }

    async fn exchange(&self, Request { method, url, headers, body }: Request) -> anyhow::Result<u16> {
        let client = self.checked_client(&url).await?;
        let mut request = client.request(method, url).headers(headers);
        if let Some(body) = body {
            request = request.body(body);
        }
        match request.send().await {
            Ok(response) => Ok(response.status().as_u16()),
            Err(error) => {
                // The URL may be secret, and the first cause says the most.
                let error = anyhow::Error::from(error.without_url());
                Err(anyhow!("{}", error.root_cause()))
            }
        }
    }
}

/// Gives a URL's host, without the brackets of an IPv6 address.
fn host(url: &Url) -> &str {
    url.host_str().unwrap_or_default().trim_matches(['[', ']'])
}

/// Builds a client that takes `addresses` for those of the `dialled` server, and never looks its name up again.
fn build_pinned(builder: ClientBuilder, dialled: &Url, addresses: &[IpAddr]) -> anyhow::Result<Client> {
    let sockets: Vec<_> = addresses.iter().map(|address| SocketAddr::new(*address, 0)).collect();
    let builder = builder.resolve_to_addrs(host(dialled), &sockets);
    Ok(builder.connect_timeout(TIMEOUT).read_timeout(READ_TIMEOUT).build()?)
}

fn tls_config(authorities: Option<&str>) -> anyhow::Result<rustls::ClientConfig> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    if let Some(pem) = authorities {
        for certificate in certificates(pem.as_bytes()).context("`ca_file`")? {
            roots.add(certificate).context("`ca_file`")?;
        }
    }
    let builder = rustls::ClientConfig::builder_with_provider(crypto()).with_safe_default_protocol_versions()?;
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}

fn parse_proxy(text: &str) -> anyhow::Result<Url> {
    let proxy = Url::parse(text).context("`proxy` is not a URL")?;
    ensure!(matches!(proxy.scheme(), "http" | "https"), "`proxy` must begin with http:// or https://");
    Ok(proxy)
}

/// Tells whether an entry of `no_proxy` covers a host. An entry is a range of addresses, or a domain with all below it.
fn no_proxy_matches(entry: &str, host: &str) -> bool {
    if let Ok(range) = entry.parse::<IpNet>()
        && let Ok(address) = host.parse::<IpAddr>()
    {
        return range.contains(&address);
    }
    let domain = entry.trim_start_matches('.').to_ascii_lowercase();
    host == domain || host.ends_with(&format!(".{domain}"))
}

#[cfg(test)]
mod tests {
    use mayfly_types::HttpCall;

    use super::*;
    use crate::lookup::SystemLookup;

    fn request(url: &str) -> Result<Request> {
        Request::new(&HttpCall { url: url.into(), ..HttpCall::default() })
    }

    /// Checking an address dials nothing.
    #[tokio::test]
    async fn no_spelling_of_a_private_address_passes() {
        let config = Config { allow_outbound: vec!["10.1.0.0/16".parse().unwrap()], ..Config::default() };
        let outbound = Outbound::new(&config, None, Arc::new(SystemLookup)).unwrap();
        let closed = "127.0.0.1 2130706433 0x7f.1 0 10.2.0.1 169.254.1.1 [::1] [::] [::ffff:127.0.0.1] [fd00::1] [fe80::1] \
                      [64:ff9b::a02:1] [2002:a02:1::] public.test@127.0.0.1";
        for host in closed.split(' ') {
            let refusal = outbound.check(&request(&format!("http://{host}/")).unwrap()).await.unwrap_err();
            assert!(refusal.error.contains("allow_outbound"), "{host}");
        }
        for host in ["203.0.113.1", "10.1.2.3", "[::ffff:10.1.2.3]", "[2001:db8::1]"] {
            outbound.check(&request(&format!("https://{host}/")).unwrap()).await.unwrap();
        }
    }

    #[test]
    fn no_proxy_covers_ranges_and_whole_domains() {
        assert!(no_proxy_matches("10.0.0.0/8", "10.1.2.3"));
        assert!(!no_proxy_matches("10.0.0.0/8", "192.0.2.1"));
        assert!(no_proxy_matches(".Corp.test", "corp.test"));
        assert!(no_proxy_matches("corp.test", "git.corp.test"));
        assert!(!no_proxy_matches("corp.test", "notcorp.test"));
    }
}
