//! The one client for URLs that users give. It resolves a name once, checks the addresses, and dials those.
//!
//! It follows no redirect: that could carry a credential elsewhere, or pass a login page off as success.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use async_trait::async_trait;
use ipnet::IpNet;
use mayfly_types::config::Config;
use mayfly_types::tls::{certificates, crypto};
use mayfly_types::{Error, HttpCall, Result, is_public, limits};
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use reqwest::{Method, Url};

/// For a whole call, up to the status.
pub const TIMEOUT: Duration = Duration::from_secs(10);
/// For a server that is sending something long.
const SILENCE: Duration = Duration::from_secs(600);
/// These describe the connection, which is the client's to do.
const RESERVED_HEADERS: [&str; 5] = ["host", "connection", "content-length", "transfer-encoding", "upgrade"];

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

#[async_trait]
pub trait Lookup: Send + Sync {
    async fn addresses(&self, name: &str) -> anyhow::Result<Vec<IpAddr>>;
}

/// The C library's resolver.
pub struct SystemLookup;

#[async_trait]
impl Lookup for SystemLookup {
    async fn addresses(&self, name: &str) -> anyhow::Result<Vec<IpAddr>> {
        Ok(tokio::net::lookup_host((name, 0)).await?.map(|address| address.ip()).collect())
    }
}

struct Resolver(Arc<dyn Lookup>);

impl reqwest::dns::Resolve for Resolver {
    fn resolve(&self, name: reqwest::dns::Name) -> reqwest::dns::Resolving {
        let lookup = self.0.clone();
        Box::pin(async move {
            let found = lookup.addresses(name.as_str()).await?.into_iter().map(|address| SocketAddr::new(address, 0));
            Ok(Box::new(found) as reqwest::dns::Addrs)
        })
    }
}

/// A call that is well formed. Its errors never repeat its URL's path or its headers, which may be secret.
pub struct Request {
    method: Method,
    url: Url,
    headers: HeaderMap,
    body: Option<String>,
}

impl Request {
    pub fn new(call: &HttpCall) -> Result<Self> {
        let method = call.method.as_deref().unwrap_or("DELETE").to_ascii_uppercase();
        let method = [Method::DELETE, Method::POST, Method::PUT, Method::PATCH, Method::GET]
            .into_iter()
            .find(|known| *known == *method);
        let method = method.ok_or_else(|| Error::invalid("`method` must be DELETE, POST, PUT, PATCH or GET"))?;
        limits::filled("url", &call.url, limits::URL_BYTES)?;
        let url = Url::parse(&call.url).map_err(|error| Error::invalid(format!("`url` is not a URL: {error}")))?;
        if !matches!(url.scheme(), "http" | "https") {
            return Err(Error::invalid("`url` must begin with http:// or https://"));
        }
        limits::at_most("headers", call.headers.len(), limits::HEADERS, "entries")?;
        limits::at_most("body", call.body.as_ref().map_or(0, String::len), limits::CALL_BODY_BYTES, "bytes")?;
        let mut headers = HeaderMap::new();
        for (name, value) in &call.headers {
            limits::filled("a name in headers", name, limits::NAME_BYTES)?;
            limits::text(&format!("headers.{name}"), value, limits::URL_BYTES)?;
            let parsed = HeaderName::try_from(name).ok().filter(|name| !RESERVED_HEADERS.contains(&name.as_str()));
            let parsed = parsed.zip(HeaderValue::try_from(value).ok());
            let (name, value) =
                parsed.ok_or_else(|| Error::invalid(format!("the header {name:?} cannot be sent as it is")))?;
            headers.append(name, value);
        }
        Ok(Self { method, url, headers, body: call.body.clone() })
    }

    /// What may be shown of it: the method and the server.
    pub fn describe(&self) -> String {
        format!("{} {}", self.method, self.url.origin().ascii_serialization())
    }
}

fn host(url: &Url) -> &str {
    url.host_str().unwrap_or_default().trim_matches(['[', ']'])
}

fn own_addresses() -> nix::Result<Vec<IpAddr>> {
    let ip = |address: nix::sys::socket::SockaddrStorage| {
        address.as_sockaddr_in().map(|v4| v4.ip().into()).or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().into()))
    };
    Ok(nix::ifaddrs::getifaddrs()?.filter_map(|link| ip(link.address?)).collect())
}

pub struct Outbound {
    allowed: Vec<IpNet>,
    proxy: Option<Url>,
    no_proxy: Vec<String>,
    tls: rustls::ClientConfig,
    lookup: Arc<dyn Lookup>,
}

impl Outbound {
    /// `authorities` is PEM to trust beside the system's.
    pub fn new(config: &Config, authorities: Option<&str>, lookup: Arc<dyn Lookup>) -> anyhow::Result<Self> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        for certificate in
            authorities.map(|pem| certificates(pem.as_bytes())).transpose().context("`ca_file`")?.unwrap_or_default()
        {
            roots.add(certificate).context("`ca_file`")?;
        }
        let tls = rustls::ClientConfig::builder_with_provider(crypto()).with_safe_default_protocol_versions()?;
        let tls = tls.with_root_certificates(roots).with_no_client_auth();
        let proxy = config.proxy.as_deref().map(Url::parse).transpose().context("`proxy` is not a URL")?;
        ensure!(
            proxy.iter().all(|proxy| matches!(proxy.scheme(), "http" | "https")),
            "`proxy` must begin with http:// or https://"
        );
        Ok(Self { allowed: config.allow_outbound.clone(), proxy, no_proxy: config.no_proxy.clone(), tls, lookup })
    }

    /// The proxy's URL less its credentials, which must not enter a guest.
    pub fn proxy_for_guests(&self) -> Option<String> {
        // With its port, always: curl would take 1080 for none.
        let proxy = self.proxy.as_ref()?;
        Some(format!("{}://{}:{}", proxy.scheme(), proxy.host_str()?, proxy.port_or_known_default()?))
    }

    fn proxy_for(&self, url: &Url) -> Option<&Url> {
        let name = host(url);
        let address = host(url).parse::<IpAddr>();
        let is_exempt = |entry: &String| match (entry.parse::<IpNet>(), &address) {
            (Ok(range), Ok(address)) => range.contains(address),
            _ => format!(".{name}").ends_with(&format!(".{}", entry.trim_start_matches('.').to_ascii_lowercase())),
        };
        self.proxy.as_ref().filter(|_| !self.no_proxy.iter().any(is_exempt))
    }

    /// A client for a server that the operator configured. It may have any address.
    pub fn for_operator(&self, server: &str) -> anyhow::Result<reqwest::ClientBuilder> {
        let client = reqwest::Client::builder().tls_backend_preconfigured(self.tls.clone()).no_proxy();
        let client = client.dns_resolver(Resolver(self.lookup.clone())).redirect(reqwest::redirect::Policy::none());
        let proxy = self.proxy_for(&Url::parse(server)?).cloned().map(reqwest::Proxy::all).transpose()?;
        Ok(proxy.into_iter().fold(client.user_agent("mayfly"), reqwest::ClientBuilder::proxy))
    }

    async fn resolve(&self, url: &Url) -> anyhow::Result<Vec<IpAddr>> {
        // The system may add ::1, which an operator who opened 127.0.0.0/8 has not thought of.
        if host(url) == "localhost" {
            return Ok(vec![std::net::Ipv4Addr::LOCALHOST.into()]);
        }
        if let Ok(address) = host(url).parse() {
            return Ok(vec![address]);
        }
        let found = self.lookup.addresses(host(url)).await.with_context(|| format!("cannot resolve {}", host(url)))?;
        ensure!(!found.is_empty(), "{} has no address", host(url));
        Ok(found)
    }

    /// All must pass, since a proxy would choose among them for itself. The host's own count as private.
    fn permitted(&self, url: &Url, addresses: Vec<IpAddr>) -> Result<Vec<IpAddr>> {
        let own = own_addresses().map_err(Error::internal)?;
        let is_open = |address: IpAddr| {
            (is_public(address) && !own.contains(&address)) || self.allowed.iter().any(|range| range.contains(&address))
        };
        if !addresses.iter().map(IpAddr::to_canonical).all(is_open) {
            let why = "has a private address, which the operator has not opened with `allow_outbound`";
            return Err(Error::invalid(format!("{} {why}", host(url))));
        }
        Ok(addresses)
    }

    /// Refuses early what could not be sent now. A name that does not resolve yet may do so later.
    pub async fn check(&self, request: &Request) -> Result<()> {
        match tokio::time::timeout(TIMEOUT, self.resolve(&request.url)).await {
            Ok(Ok(addresses)) => self.permitted(&request.url, addresses).map(drop),
            Ok(Err(_)) | Err(_) => Ok(()),
        }
    }

    /// Gives the status. The body is never read.
    pub async fn send(&self, request: Request) -> anyhow::Result<u16> {
        tokio::time::timeout(TIMEOUT, self.exchange(request))
            .await
            .map_err(|_| anyhow!("no answer came within {TIMEOUT:?}"))?
    }

    // SHIM: call `checked_client`, and match on its `CallError`.
    pub async fn client_for(&self, url: &Url) -> anyhow::Result<reqwest::Client> {
        match self.checked_client(url).await {
            Ok(client) => Ok(client),
            Err(CallError::Refused(refusal)) => Err(refusal.into()),
            Err(CallError::Failed(error)) => Err(error),
        }
    }

    /// A client that dials only the checked addresses of this URL's server. It is for no other server.
    pub async fn checked_client(&self, url: &Url) -> Result<reqwest::Client, CallError> {
        let resolved = self.resolve(url).await;
        let client = reqwest::Client::builder().tls_backend_preconfigured(self.tls.clone()).no_proxy();
        let (client, dialled, addresses) = match self.proxy_for(url) {
            None => (client, url, self.permitted(url, resolved?)?),
            Some(proxy) => {
                // Behind a proxy, outside names often resolve only there. Then its own policy is the one that holds.
                resolved.ok().map(|addresses| self.permitted(url, addresses)).transpose()?;
                (
                    client.proxy(reqwest::Proxy::all(proxy.clone()).map_err(anyhow::Error::from)?),
                    proxy,
                    self.resolve(proxy).await?,
                )
            }
        };
        let addresses: Vec<_> = addresses.into_iter().map(|address| SocketAddr::new(address, 0)).collect();
        let client = client.resolve_to_addrs(host(dialled), &addresses).redirect(reqwest::redirect::Policy::none());
        Ok(client
            .user_agent("mayfly")
            .connect_timeout(TIMEOUT)
            .read_timeout(SILENCE)
            .build()
            .map_err(anyhow::Error::from)?)
    }

    async fn exchange(&self, Request { method, url, headers, body }: Request) -> anyhow::Result<u16> {
        let request = self.client_for(&url).await?.request(method, url).headers(headers);
        let sent = if let Some(body) = body { request.body(body) } else { request }.send().await;
        Ok(sent
            .map_err(|error| anyhow!("{}", anyhow::Error::from(error.without_url()).root_cause()))?
            .status()
            .as_u16())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
    fn only_the_server_is_ever_shown() {
        assert_eq!(
            request("https://me:secret@a.test:8443/secret?secret").unwrap().describe(),
            "DELETE https://a.test:8443"
        );
        let split = HttpCall {
            url: "http://a.test".into(),
            headers: [("A".into(), "secret\r\nB: c".into())].into(),
            ..HttpCall::default()
        };
        for refused in [Request::new(&split), request("file:///secret"), request("secret")] {
            assert!(!refused.err().unwrap().error.contains("secret"));
        }
    }
}
