//! [`Previews`]: finds a request's target, decides who may open it, and makes links to it.

use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::Response;
use mayfly_interfaces::{PreviewAccess, PreviewPolicy, Tunnel};
use mayfly_ledger::vault::Vault;
use mayfly_tenancy::{Caller, Need, Tenancy};
use mayfly_types::config::Config;
use mayfly_types::{
    Code, CreateLink, Error, INTERPRETER_PORT, Link, OrgId, Result, SandboxId, Visibility, check_port, limits,
};
use mayfly_util::Clock;

use crate::pass::{Pass, Signer};
use crate::target::Target;
use crate::{headers, proxy};

/// What comes before the pass in a link's query.
pub const LINK_PARAMETER: &str = "mayfly_pass=";
const DEFAULT_LINK_SECONDS: u64 = 24 * 3600;

pub struct Previews {
    suffix: Option<String>,
    is_tls: bool,
    signer: Signer,
    clock: Clock,
}

/// Splits `Host` into its name, and its port with the colon.
fn split_host(headers: &HeaderMap) -> (&str, &str) {
    let host = headers.get(header::HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
    host.split_at(host.rfind(':').filter(|colon| host[colon + 1..].parse::<u16>().is_ok()).unwrap_or(host.len()))
}

impl Previews {
    pub fn new(config: &Config, vault: &Vault, clock: Clock) -> Self {
        let suffix = config.preview_suffix.as_deref().map(|suffix| suffix.trim_matches('.').to_ascii_lowercase());
        Self { suffix, is_tls: config.tls_cert.is_some(), signer: Signer::new(vault.derive("preview passes")), clock }
    }

    /// Gives the target as the host name has it, so its sandbox may be a name. Any other name under the suffix, such as
    /// `api`, is not a preview's.
    pub fn target(&self, headers: &HeaderMap) -> Option<Target> {
        let name = split_host(headers).0.trim_end_matches('.').to_ascii_lowercase();
        let (port, id) = name.strip_suffix(self.suffix.as_ref()?)?.strip_suffix('.')?.split_once('-')?;
        let is_plain = id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        // One spelling, or a preview would have several origins.
        let port = port.parse().ok().filter(|number: &u16| is_plain && number.to_string() == port)?;
        Some(Target { sandbox: id.to_owned().into(), port })
    }

    /// Tells whether the client uses TLS, even if a proxy in front ends it.
    pub fn is_secure(&self, headers: &HeaderMap) -> bool {
        self.is_tls || headers.get("x-forwarded-proto").is_some_and(|scheme| scheme == "https")
    }

    /// Gives a preview's URL, with the scheme and port by which the request with these headers came.
    pub fn url(&self, Target { sandbox, port }: &Target, headers: &HeaderMap) -> Option<String> {
        let scheme = if self.is_secure(headers) { "https" } else { "http" };
        Some(format!("{scheme}://{port}-{sandbox}.{}{}", self.suffix.as_ref()?, split_host(headers).1))
    }

    /// Makes a signed link, with `name` in the place of the id if that is given. It opens no later sandbox of that name.
    ///
    /// The caller must have been checked to have the use of the sandbox.
    pub fn link(
        &self,
        caller: &Caller,
        sandbox: SandboxId,
        name: Option<&str>,
        request: CreateLink,
        headers: &HeaderMap,
    ) -> Result<Link> {
        check_port(request.port)?;
        limits::seconds("expires_in_seconds", request.expires_in_seconds)?;
        let target = Target { sandbox, port: request.port };
        let shown = name.and_then(|name| Target::by_name(name, &caller.org, target.port)).unwrap_or(target.clone());
        let url = self.url(&shown, headers).ok_or(Code::Unsupported.with("this host has no `preview_suffix`"))?;
        let expires_at =
            (self.clock)() + Duration::from_secs(request.expires_in_seconds.unwrap_or(DEFAULT_LINK_SECONDS));
        let pass = self.signer.sign(&target, &Pass { key: caller.key.id.clone(), expires_at });
        Ok(Link { url: format!("{url}/?{LINK_PARAMETER}{pass}"), expires_at })
    }

    /// Answers a visitor's request for a preview: checks who is asking, then relays the request to the guest.
    pub async fn handle(
        &self,
        sandboxes: &dyn PreviewAccess,
        tenancy: &Tenancy,
        target: Target,
        mut request: Request,
    ) -> Result<Response> {
        let is_secure = self.is_secure(request.headers());
        let origin = self.url(&target, request.headers()).unwrap_or_default();
        if target.is_by_name() && request.headers().contains_key("service-worker") {
            let why = "it would outlive the sandbox, and see what is meant for the next of that name";
            return Err(Code::Forbidden.with(format!("a service worker needs the URL with the sandbox's id: {why}")));
        }
        let target = target.resolve(sandboxes).await?;
        let policy = sandboxes.policy(&target.sandbox)?;
        let gate = Gate { previews: self, tenancy, target: &target, org: policy.org.clone(), owner: &policy.owner };

        let query: Vec<_> = request.uri().query().unwrap_or_default().split('&').collect();
        if let Some(pass) = query.iter().find_map(|pair| pair.strip_prefix(LINK_PARAMETER)) {
            let seconds = gate.check_pass(pass).await?.duration_since((self.clock)()).as_secs();
            let rest: Vec<_> = query.iter().copied().filter(|pair| !pair.starts_with(LINK_PARAMETER)).collect();
            let location =
                format!("{origin}{}{}{}", request.uri().path(), if rest.is_empty() { "" } else { "?" }, rest.join("&"));
            let redirect = Response::builder()
                .status(StatusCode::SEE_OTHER)
                .header(header::LOCATION, location)
                .header(header::SET_COOKIE, headers::cookie(pass, seconds, is_secure))
                .header(header::CACHE_CONTROL, "no-store");
            return redirect.body(Body::empty()).map_err(Error::invalid);
        }

        let (key, passes) = headers::take_credentials(request.headers_mut());
        if policy.visibility == Visibility::Private || target.port == INTERPRETER_PORT {
            match key {
                Some(key) => gate.check_caller(tenancy.authenticate(&key).await?)?,
                None => {
                    gate.check_passes(passes).await?;
                    headers::require_own_page(request.method(), request.headers(), &origin)?;
                }
            }
        } else {
            mayfly_tenancy::client::admit_visitor(&gate.org)?;
        }
        self.relay(sandboxes.visit(&target.sandbox, target.port).await?, target.port, &policy, request).await
    }

    /// Relays the request of a visitor who has been let in.
    pub async fn relay(
        &self,
        tunnel: Tunnel,
        port: u16,
        policy: &PreviewPolicy,
        mut request: Request,
    ) -> Result<Response> {
        headers::take_credentials(request.headers_mut());
        let is_secure = self.is_secure(request.headers());
        let host = policy.host.as_ref().map(|host| host.replace("${PORT}", &port.to_string()));
        let mut response = proxy::exchange(request, tunnel, is_secure, host).await?;
        headers::confine(response.headers_mut(), policy.visibility);
        Ok(response)
    }
}

/// Decides who may open one preview.
struct Gate<'a> {
    previews: &'a Previews,
    tenancy: &'a Tenancy,
    target: &'a Target,
    org: OrgId,
    owner: &'a str,
}

fn stranger(why: &str) -> Error {
    Code::Unauthorized.with(format!("this preview is private, and {why}: ask for a link with `mayfly preview`"))
}

impl Gate<'_> {
    fn check_caller(&self, caller: Caller) -> Result<()> {
        let may_use = caller.org.id == self.org
            && caller.sees(&self.target.sandbox, self.owner)
            && caller.require(Need::Use).is_ok();
        if !may_use {
            return Err(stranger("the key cannot use its sandbox"));
        }
        mayfly_tenancy::client::note_entry(&caller, &self.target.sandbox, self.owner);
        Ok(())
    }

    /// Checks a pass, and gives its expiry.
    async fn check_pass(&self, pass: &str) -> Result<jiff::Timestamp> {
        let pass = self.previews.signer.verify(self.target, pass).ok_or_else(|| stranger("the link is not for it"))?;
        if pass.expires_at <= (self.previews.clock)() {
            return Err(stranger("the link has expired"));
        }
        // Whoever has a link is counted as a visitor, and not as the key that made it.
        mayfly_tenancy::client::admit_visitor(&self.org)?;
        self.check_caller(self.tenancy.caller(pass.key).await?)?;
        Ok(pass.expires_at)
    }

    /// A sibling's script can plant a cookie of the same name, which must not lock the visitor out.
    async fn check_passes(&self, passes: Vec<String>) -> Result<()> {
        let own = passes.iter().find(|pass| self.previews.signer.verify(self.target, pass).is_some());
        self.check_pass(own.ok_or_else(|| stranger("you have not opened a link to it"))?).await?;
        Ok(())
    }
}
