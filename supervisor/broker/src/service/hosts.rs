//! The host names that connections and header rules take over. A guest resolves such a name to its gateway, which
//! answers for it by TLS.

use std::sync::Arc;

use axum::body::Body;
use axum::http::Request;
use axum::response::Response;
use mayfly_ledger::Connection;
use mayfly_tenancy::Caller;
use mayfly_types::{Code, CreateSandbox, Error, Grant, OrgId, Result, Sandbox, SandboxId};
use rustls::ServerConfig;

use crate::db;
use crate::rules::authority::{Signer, check_host};
use crate::service::broker::Broker;
use crate::service::relay::{CallMeter, Relayed};

fn not_taken_over(host: &str) -> Error {
    Code::Forbidden.with(format!("none of this sandbox's connections has the host {host:.253}"))
}

impl Broker {
    async fn signer(&self) -> Result<&Signer> {
        let vault = self.vault.clone();
        let find_or_make = move |db: &Connection| {
            if let Some(key) = db::signing_key(db, &vault)? {
                return Ok(key);
            }
            let key = Signer::new_key()?;
            db::set_signing_key(db, &vault, &key)?;
            Ok(key)
        };
        let load = async || Signer::with_key(&self.ledger.write("signing_key", find_or_make).await?);
        self.signer.get_or_try_init(load).await
    }

    /// Checks the connections that a create names, and has its sandbox trust the gateway for their hosts.
    pub async fn prepare_create(&self, caller: &Caller, request: &mut CreateSandbox) -> Result<()> {
        self.prepare_create_with(caller, request, Vec::new()).await
    }

    /// Does the same for a sandbox that must trust the gateway for these `hosts` too.
    pub async fn prepare_create_with(
        &self,
        caller: &Caller,
        request: &mut CreateSandbox,
        mut hosts: Vec<String>,
    ) -> Result<()> {
        let granted = self.open_all(caller, &request.connections).await?;
        hosts.extend(granted.into_iter().filter_map(|granted| granted.saved.host));
        hosts.sort();
        hosts.dedup();
        if hosts.is_empty() {
            return Ok(());
        }
        let signer = self.signer().await?;
        let authorities = hosts.iter().map(|host| signer.authority(host)).collect::<Result<String>>()?;
        mayfly_sandbox::trust(&mut request.env, &self.config, &hosts, authorities.trim_end().into());
        Ok(())
    }

    /// Lists a sandbox's grants whose connections take over a host.
    async fn grants_for(&self, org: &OrgId, sandbox: &Sandbox, host: &str) -> Result<Vec<Grant>> {
        let mut grants = sandbox.connections.clone();
        if !grants.is_empty() {
            let org = org.clone();
            let host = host.to_owned();
            let names = self.ledger.read(move |db| db::names_with_host(db, &org, &host)).await?;
            grants.retain(|grant| names.contains(&grant.name));
        }
        Ok(grants)
    }

    /// Gives the name whose authority signs for a host, if the gateway stands in for that host in this sandbox.
    async fn domain_for(&self, id: &SandboxId, host: &str) -> Result<Option<String>> {
        let Some((org, sandbox)) = self.sandboxes.behind_gateway(id) else { return Ok(None) };
        if !self.grants_for(&org, &sandbox, host).await?.is_empty() {
            return Ok(Some(host.into()));
        }
        self.ruled_domain(&sandbox, host).await
    }

    pub async fn takes_over(&self, id: &SandboxId, host: &str) -> Result<bool> {
        Ok(self.domain_for(id, host).await?.is_some())
    }

    /// Gives the settings of a TLS server that stands in for a host towards one sandbox.
    pub async fn server_for(&self, id: &SandboxId, host: &str) -> Result<Arc<ServerConfig>> {
        check_host("the name in the handshake", host)?;
        let domain = self.domain_for(id, host).await?.ok_or_else(|| not_taken_over(host))?;
        self.signer().await?.server(&domain, host, (self.clock)()).map_err(Error::internal)
    }

    /// Passes on a request that a guest has sent to a host that is taken over.
    pub async fn relay_for_host(
        &self,
        id: &SandboxId,
        host: &str,
        request: Request<Body>,
        meter: &dyn CallMeter,
    ) -> Result<Response> {
        let named = request.headers().get("host").and_then(|named| named.to_str().ok()).unwrap_or_default();
        let is_for_host = named.strip_suffix(":443").unwrap_or(named).eq_ignore_ascii_case(host);
        if !is_for_host || request.uri().authority().is_some() {
            return Err(Code::Forbidden.with(format!("this connection is to {host}, and the request names another")));
        }

        let (org, sandbox) = self.caller_of_gateway(id)?;
        let whole = request.uri().path_and_query().map(ToString::to_string).unwrap_or_default();
        let grants = self.grants_for(&org, &sandbox, host).await?;
        if grants.is_empty()
            && let Some(granted) = self.open_rule(&org, &sandbox, host).await?
        {
            let relayed = Relayed { org, sandbox, granted, target: &whole, host: Some(host) };
            return self.relay_http(relayed, request, meter).await;
        }

        let mut refusal = not_taken_over(host);
        for grant in grants {
            let granted = self.open_for_sandbox(&org, &sandbox, &grant).await?;
            let url = granted.target.url()?;
            let below = whole.strip_prefix(url.path().trim_end_matches('/'));
            let Some(target) = below.filter(|rest| rest.is_empty() || rest.starts_with(['/', '?'])) else {
                refusal = Code::Forbidden.with("the path is not below the connection's URL");
                continue;
            };
            let relayed = Relayed { org, sandbox, granted, target, host: Some(host) };
            return self.relay_http(relayed, request, meter).await;
        }
        Err(refusal)
    }
}
