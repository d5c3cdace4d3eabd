//! The calls that each side makes to the other. Each is a POST of JSON.

use std::collections::BTreeMap;

use mayfly_chunks::Digest;
use mayfly_sandbox::{Claim, Load, Portable, StoredElsewhere};
use mayfly_types::config::Config;
use mayfly_types::platform::Platform;
use mayfly_types::{InstanceId, KeyId, Ready, SandboxId, Snapshots};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::protocol::changes::{Definitions, Entry};

pub trait Call: Serialize + DeserializeOwned + Send + Sync + 'static {
    const PATH: &str;
    /// How long the caller waits for the reply.
    const SECONDS: u64;
    type Reply: Serialize + DeserializeOwned + Send;
}

macro_rules! calls {
    ($($call:ident at $name:literal within $seconds:literal gives $reply:ty;)*) => {$(
        impl Call for $call {
            const PATH: &str = concat!("/fleet/1/", $name);
            const SECONDS: u64 = $seconds;
            type Reply = $reply;
        }
    )*};
}

// A host calls a control plane.
calls! {
    Join at "join" within 60 gives Joined;
    Renew at "renew" within 5 gives Enrolment;
    Exchange at "exchange" within 30 gives ExchangeReply;
    MakeClaim at "claim" within 15 gives ();
    ClaimVolume at "claim-volume" within 15 gives ();
    BeginUpload at "begin-upload" within 120 gives Option<Parcel>;
    FinishUpload at "finish-upload" within 120 gives ();
    Fetch at "fetch" within 120 gives Option<Fetched>;
    Borrow at "borrow" within 120 gives Parcel;
    Release at "release" within 600 gives bool;
}

// A control plane calls a host.
calls! {
    CarryOut at "carry-out" within 3600 gives ();
    Inventory at "inventory" within 60 gives Vec<String>;
    FindSigned at "find-signed" within 30 gives Option<SandboxId>;
}

#[derive(Serialize, Deserialize)]
pub struct Join {
    pub secret: String,
    pub instance: InstanceId,
    pub name: String,
    /// A point on P-256.
    pub public_key: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub struct Joined {
    pub enrolment: Enrolment,
    pub definitions: Definitions,
}

/// Asks for a new certificate, and for the fleet's settings as they are now.
#[derive(Serialize, Deserialize)]
pub struct Renew {}

/// What a host is given as a member.
#[derive(Clone, Serialize, Deserialize)]
pub struct Enrolment {
    pub name: String,
    /// The host's certificate, in DER.
    pub certificate: Vec<u8>,
    /// With this, a link or a token that one host has signed is good on all.
    pub signing_key: [u8; 32],
    pub public_url: Option<String>,
    pub preview_suffix: Option<String>,
    pub database_address: Option<String>,
}

/// How a host stands.
#[derive(Clone, Serialize, Deserialize)]
pub struct Report {
    pub address: String,
    pub ready: Ready,
    /// Whether the host's own drain mode is on.
    pub is_draining: bool,
    pub labels: BTreeMap<String, String>,
    pub platform: Platform,
    pub load: Load,
}

/// Renews a host's lease, and delivers the next entries of its outbox.
#[derive(Serialize, Deserialize)]
pub struct Exchange {
    /// With `sequence`, this orders a host's exchanges, so that one which comes late is refused.
    pub session: i64,
    pub sequence: i64,
    pub report: Report,
    pub entries: Vec<Entry>,
    /// This is set if `entries` reach the end of the outbox, and was read before them.
    pub claims: Option<Claims>,
    /// The ids of the orders that have been carried out.
    pub done: Vec<i64>,
    /// The ids of the orders whose last attempt has failed.
    #[serde(default)]
    pub failed: Vec<i64>,
    /// The version of the definitions that the host has.
    pub definitions: i64,
}

/// The claims that a host still holds. All others with numbers below `next` have ended.
#[derive(Serialize, Deserialize)]
pub struct Claims {
    pub next: i64,
    pub held: Vec<i64>,
    /// The claims of machines that were running when the supervisor started.
    pub adopted: Vec<MakeClaim>,
}

#[derive(Serialize, Deserialize)]
pub struct ExchangeReply {
    /// A host that is lost has none of its entries taken until it has carried out its orders.
    pub is_lost: bool,
    /// How often the host has been declared lost.
    pub epoch: i64,
    pub definitions: Definitions,
    pub orders: Vec<Order>,
    /// Items of the host whose files are not in the bucket yet.
    pub unsaved: Vec<String>,
    /// The organizations whose home the host is.
    pub homes: Vec<String>,
    pub lease_seconds: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct MakeClaim {
    pub session: i64,
    pub number: i64,
    pub claim: Claim,
}

/// Asks whether a frozen volume is still the host's. If so, it cannot move until the claim has ended.
#[derive(Serialize, Deserialize)]
pub struct ClaimVolume(pub MakeClaim);

#[derive(Clone, Serialize, Deserialize)]
pub struct Order {
    pub id: i64,
    /// The id of a sandbox, a snapshot, a volume or a version of a template.
    pub subject: String,
    pub task: Task,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", tag = "do")]
pub enum Task {
    /// Take it in as the host's own. `has_source` says whether a snapshot's sandbox lives on the same host.
    Adopt {
        wake: bool,
        has_source: bool,
    },
    /// Make a copy of it, or bring the copy up to date.
    Copy,
    /// Remove it from the host, whose own it is not.
    Forget,
    Destroy {
        actor: KeyId,
        snapshots: Snapshots,
    },
    Hibernate,
    /// Start its time again, because a copy of it has been used.
    Touch,
    /// Have a volume uploaded, and keep it unchanged.
    Freeze,
    /// Let a frozen volume be used again.
    Thaw,
    /// Delete a layer cache, because the organization's home has made another.
    Discard,
    /// Keep a frozen volume until its new host has it. No host is sent this, and it then becomes `Forget`.
    Keep,
    /// A later release has given the order. It waits until the host has been updated.
    #[serde(other)]
    Unknown,
}

/// Has a host carry out its orders about these subjects now, and waits for that.
#[derive(Serialize, Deserialize)]
pub struct CarryOut {
    pub subjects: Vec<String>,
}

/// Asks for the ids of the sandboxes and items that a host has as its own, once it has sent its outbox.
#[derive(Serialize, Deserialize)]
pub struct Inventory {}

/// Asks which of a host's sandboxes one of E2B's signed URLs is for.
#[derive(Serialize, Deserialize)]
pub struct FindSigned {
    pub is_read: bool,
    pub uri: String,
}

/// What other hosts store for the key that makes a request.
#[derive(Serialize, Deserialize)]
pub struct StorageNote {
    pub key: KeyId,
    pub stored: StoredElsewhere,
}

/// Records which chunks an item needs. The reply lists those that the bucket lacks.
#[derive(Serialize, Deserialize)]
pub struct BeginUpload {
    pub item: String,
    /// The manifests of its files, and the chunks that are its organization's own.
    pub own: Vec<Digest>,
    /// The chunks of built-in templates, which all organizations share.
    pub built_in: Vec<Digest>,
}

#[derive(Serialize, Deserialize)]
pub struct FinishUpload {
    pub item: String,
}

#[derive(Serialize, Deserialize)]
pub struct Fetch {
    pub subject: String,
}

#[derive(Serialize, Deserialize)]
pub struct Fetched {
    pub portable: Portable,
    pub parcel: Parcel,
}

/// Has the bucket keep an item's chunks until the loan is released. The reply lists them.
#[derive(Serialize, Deserialize)]
pub struct Borrow {
    pub item: String,
    pub loan: String,
}

/// Deletes what only this item or loan needs from the bucket. The reply tells whether the bucket had it.
#[derive(Serialize, Deserialize)]
pub struct Release {
    pub item: String,
}

/// Some objects of the bucket, with all that it takes to read and write them.
#[derive(Serialize, Deserialize)]
pub struct Parcel {
    pub bucket: BucketAccess,
    pub own_key: [u8; 32],
    pub built_in_key: [u8; 32],
    pub objects: Vec<Object>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Object {
    /// The digest of a chunk or a manifest.
    pub digest: Digest,
    pub name: String,
    pub is_built_in: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct BucketAccess {
    pub fleet: InstanceId,
    pub url: Option<String>,
    pub region: String,
    pub access_key_id: Option<String>,
    pub secret_access_key: Option<String>,
}

impl BucketAccess {
    pub fn of(config: &Config, fleet: InstanceId) -> Self {
        let or_variable = |given: &Option<String>, name| given.clone().or_else(|| std::env::var(name).ok());
        Self {
            fleet,
            url: config.s3_url.clone(),
            region: config.s3_region.clone(),
            access_key_id: or_variable(&config.s3_access_key_id, "AWS_ACCESS_KEY_ID"),
            secret_access_key: or_variable(&config.s3_secret_access_key, "AWS_SECRET_ACCESS_KEY"),
        }
    }

    /// Gives settings that name this bucket.
    pub fn config(&self) -> Config {
        Config {
            s3_url: self.url.clone(),
            s3_region: self.region.clone(),
            s3_access_key_id: self.access_key_id.clone(),
            s3_secret_access_key: self.secret_access_key.clone(),
            ..Config::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_reply_of_a_later_release_is_read_although_it_has_new_fields_and_orders() {
        let reply = json!({
            "is_lost": false, "epoch": 0, "unsaved": [], "homes": [], "lease_seconds": 15, "later": 1,
            "definitions": {"version": 1, "changed": [], "later": 1},
            "orders": [
                {"id": 1, "subject": "a", "task": {"do": "later", "how": 1}},
                {"id": 2, "subject": "b", "task": {"do": "adopt", "wake": true, "has_source": false, "later": 1}},
            ],
        });
        let orders = serde_json::from_value::<ExchangeReply>(reply).unwrap().orders;
        assert!(matches!(orders[0].task, Task::Unknown));
        assert!(matches!(orders[1].task, Task::Adopt { wake: true, .. }));
    }
}
