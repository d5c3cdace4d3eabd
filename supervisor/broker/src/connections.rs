//! Saved connections. Each one's URL and headers are sealed under a key that its deletion destroys.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use mayfly_ledger::vault::{Sealed, Vault};
use mayfly_ledger::{Connection, Json, change, rows};
use mayfly_outbound::Request;
use mayfly_tenancy::events::Act;
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::{
    Code, ConnectionType, CreateConnection, Error, Grant, HttpCall, OrgId, Result, SavedConnection, limits, new_id,
};
use percent_encoding::percent_decode_str;
use reqwest::Url;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{Broker, Scrubber};

/// A shorter value, such as `v1` or `true`, is a secret only if its name says so.
const MIN_UNNAMED_SECRET: usize = 12;

fn is_secret(name: &str, value: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let ends = ["auth", "authorization", "cookie", "key", "pass", "password", "secret", "sig", "signature", "token"];
    value.len() >= MIN_UNNAMED_SECRET || name.split(['-', '_']).any(|word| ends.iter().any(|end| word.ends_with(end)))
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Target {
    pub url: String,
    pub headers: BTreeMap<String, String>,
}

/// Their values are no credential, and masking them would spoil answers.
pub(crate) fn is_plain_header(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    ["accept", "accept-language", "content-type", "user-agent"].contains(&&*name)
        || ["-version", "-beta"].iter().any(|end| name.ends_with(end))
}

/// A header's whole value, and each part of it that could be used alone.
fn secrets_in(value: &str) -> Vec<String> {
    let token = value.split_once(' ').map_or(value, |(_, token)| token.trim());
    let login = STANDARD.decode(token).ok().and_then(|login| String::from_utf8(login).ok());
    let login = login.filter(|_| value.to_ascii_lowercase().starts_with("basic ")).unwrap_or_default();
    let (user, password) = login.split_once(':').unwrap_or_default();
    let pairs = value.split([';', ',']).filter_map(|pair| Some(pair.split_once('=')?.1.trim_matches(['"', ' '])));
    let parts = pairs.chain([user]).filter(|part| part.len() >= 8);
    [value, token, &login, password].into_iter().chain(parts).map(Into::into).collect()
}

impl Target {
    pub fn url(&self) -> Result<Url> {
        Url::parse(&self.url).map_err(Error::internal)
    }

    fn secrets(&self) -> Result<Vec<String>> {
        let url = self.url()?;
        let plain = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let is_token = |part: &String| is_secret("", part) && part.contains(|c: char| c.is_ascii_digit());
        let in_query = url.query_pairs().filter(|(name, value)| is_secret(name, value));
        let user = plain(url.username());
        let password = plain(url.password().unwrap_or_default());
        let login = (!user.is_empty()).then(|| format!("Basic {}", STANDARD.encode(format!("{user}:{password}"))));
        let headers = self.headers.iter().filter(|(name, value)| !is_plain_header(name) && is_secret(name, value));
        Ok((headers.map(|(_, value)| value).chain(&login).flat_map(|value| secrets_in(value)))
            .chain(in_query.map(|(_, value)| value.into_owned()))
            .chain(url.path().split('/').map(plain).filter(is_token))
            .collect())
    }

    /// These are masked only in its own answers. Elsewhere the same server may be a public site.
    fn addresses(&self) -> Result<Vec<String>> {
        let url = self.url()?;
        let origin = url.origin().ascii_serialization();
        let servers = [origin.rsplit('/').next(), url.domain()]
            .into_iter()
            .flatten()
            .filter(|name| name.contains('.'))
            .map(Into::into);
        Ok([format!("{origin}{}", url.path().trim_end_matches('/')), origin.clone()]
            .into_iter()
            .chain(servers)
            .collect())
    }
}

/// A connection as one run or sandbox may use it.
pub struct Granted {
    pub saved: SavedConnection,
    /// The connection's own lists, and its user's.
    pub grants: [Grant; 2],
    pub secrets: Vec<String>,
    pub(crate) scrubber: Scrubber,
    pub(crate) target: Target,
}

fn own_lists(saved: &SavedConnection) -> Grant {
    let SavedConnection { name, methods, paths, tools, .. } = saved.clone();
    Grant { name, methods, paths, tools }
}

fn check_fits(kind: ConnectionType, grant: &Grant) -> Result<()> {
    let (stray, other) = match kind {
        ConnectionType::Http => (grant.tools.as_ref().map(|_| "`tools`"), "mcp"),
        ConnectionType::Mcp => {
            (grant.methods.as_ref().or(grant.paths.as_ref()).map(|_| "`methods` and `paths`"), "http")
        }
    };
    stray.map_or(Ok(()), |fields| Err(Error::invalid(format!("{:?}: only type `{other}` takes {fields}", grant.name))))
}

fn find(db: &Connection, org: &OrgId, name: &str) -> mayfly_ledger::Result<(SavedConnection, Sealed)> {
    let sql = "SELECT record, sealed FROM connections WHERE org = ? AND name = ?";
    let read = |row: &rusqlite::Row<'_>| Ok((row.get::<_, Json<_>>(0)?.0, row.get::<_, Json<_>>(1)?.0));
    let found = rows(db, sql, (org.as_str(), name), read)?.pop();
    Ok(found.ok_or_else(|| Code::NotFound.with(format!("there is no connection {name:?}")))?)
}

fn all(db: &Connection, org: &OrgId) -> mayfly_ledger::Result<Vec<SavedConnection>> {
    let sql = "SELECT record FROM connections WHERE org = ? ORDER BY name";
    rows(db, sql, [org.as_str()], |row| Ok(row.get::<_, Json<_>>(0)?.0))
}

impl Broker {
    pub async fn save(
        &self,
        caller: &Caller,
        request: CreateConnection,
        idempotency_key: IdempotencyKey,
    ) -> Result<SavedConnection> {
        let CreateConnection { name, kind, url, headers, description, methods, paths, tools } = request;
        let reads = || (kind == ConnectionType::Http).then(|| vec!["GET".into(), "HEAD".into()]);
        let methods = methods.map(|all| all.iter().map(|method| method.to_ascii_uppercase()).collect()).or_else(reads);
        let act = Act::by(caller, (self.clock)());
        let header_names = headers.keys().cloned().collect();
        let id = new_id("conn");
        let owner = caller.name();
        let created_at = act.at;
        let saved =
            SavedConnection { id, name, kind, description, header_names, methods, paths, tools, owner, created_at };
        own_lists(&saved).validate()?;
        check_fits(kind, &own_lists(&saved))?;
        saved.description.iter().try_for_each(|text| limits::text("description", text, limits::DESCRIPTION_BYTES))?;
        let call = HttpCall { url, headers, ..HttpCall::default() };
        self.outbound.check(&Request::new(&call)?).await?;
        let target = Target { url: call.url, headers: call.headers };
        let vault = self.vault.clone();
        let insert = move |db: &Connection| {
            let others = all(db, &act.org)?;
            if others.iter().any(|other| other.name == saved.name) {
                return Err(Code::Conflict.with(format!("there is a connection {:?} already", saved.name)).into());
            }
            limits::at_most("the organization", others.len() + 1, limits::DEFINITIONS_PER_ORG, "connections")?;
            let row =
                (&saved.id, act.org.as_str(), &saved.name, Json(&saved), Json(vault.seal(db, &saved.id, &target)?));
            change(db, "INSERT INTO connections VALUES (?, ?, ?, ?, ?)", row)?;
            act.record(db, "connection.created", &saved.id, json!({"name": saved.name}))?;
            idempotency_key.remember(db, saved)
        };
        Ok(self.ledger.write("connection", insert).await?)
    }

    pub async fn connections(&self, caller: &Caller) -> Result<Vec<SavedConnection>> {
        let org = caller.org.id.clone();
        Ok(self.ledger.read(move |db| all(db, &org)).await?)
    }

    /// Runs and sandboxes that have it are refused from their next call on.
    pub async fn delete(&self, caller: &Caller, name: String) -> Result<()> {
        let act = Act::by(caller, (self.clock)());
        let delete = move |db: &Connection| {
            let id = find(db, &act.org, &name)?.0.id;
            Vault::destroy_key(db, &id)?;
            change(db, "DELETE FROM connections WHERE id = ?", [&id])?;
            act.record(db, "connection.deleted", &id, json!({"name": name}))
        };
        Ok(self.ledger.write_even_if_full("connection_deleted", delete).await?)
    }

    pub(crate) async fn require_saved(&self, granted: &Granted) -> Result<()> {
        let id = granted.saved.id.clone();
        let found = self.ledger.read(move |db| rows(db, "SELECT 1 FROM connections WHERE id = ?", [id], |_| Ok(())));
        found.await?.pop().ok_or_else(|| Code::Forbidden.with("the connection has been deleted"))
    }

    pub async fn open(&self, org: &OrgId, grant: &Grant) -> Result<Granted> {
        let org = org.clone();
        let name = grant.name.clone();
        let vault = self.vault.clone();
        let open = move |db: &Connection| {
            let (saved, sealed) = find(db, &org, &name)?;
            vault.open::<Target>(db, &saved.id, &sealed).map(|target| (saved, target))
        };
        let (saved, target) = self.ledger.read(open).await?;
        check_fits(saved.kind, grant)?;
        let grants = [own_lists(&saved), grant.clone()];
        let secrets = target.secrets()?;
        Ok(Granted {
            saved,
            grants,
            scrubber: Scrubber::new(secrets.iter().chain(&target.addresses()?))?,
            secrets,
            target,
        })
    }

    /// Refuses grants that are malformed, or name no connection.
    pub async fn open_all(&self, org: &OrgId, grants: &[Grant]) -> Result<Vec<Granted>> {
        Grant::validate_all(grants)?;
        futures_util::future::try_join_all(grants.iter().map(|grant| self.open(org, grant))).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_part_that_could_be_used_alone_is_a_secret() {
        let headers = [
            ("Authorization", "Bearer tok3n"),
            ("Cookie", "a=1; id=session-id"),
            ("X-Api-Version", "2022-11-28"),
            ("X-Readonly", "true"),
        ];
        let url = "https://me:p%40ssword@api.a.test:8443/v1/T0123456789ABCDEF?format=json&key=k3y1".into();
        let target = Target { url, headers: headers.map(|(name, value)| (name.into(), value.into())).into() };
        let scrubber = Scrubber::new(&[target.secrets().unwrap(), target.addresses().unwrap()].concat()).unwrap();
        for secret in ["tok3n", "session-id", "p@ssword", "bWU6cEBzc3dvcmQ=", "T0123456789ABCDEF", "k3y1", "api.a.test"]
        {
            assert_eq!(scrubber.text(secret), "[secret]", "{secret}");
        }
        assert!(!scrubber.finds(b"Bearer me true 2022-11-28 json /v1/ 1"));
    }
}
