//! Tests of [`Tenancy`] on a real ledger, with a clock that they move.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use mayfly_ledger::Ledger;
use mayfly_ledger::vault::Vault;
use mayfly_types::{Code, CreateKey, CreateOrg, CreatePerson, Event, NewKey, Quota, Role, SandboxId};
use serde_json::json;

use crate::model::grant::digest;
use crate::oauth::{Client, Proof};
use crate::{Attempt, Caller, IdempotencyKey, Need, Tenancy};

struct Fixture {
    tenancy: Tenancy,
    now: Arc<Mutex<Timestamp>>,
    operator: Caller,
    _directory: tempfile::TempDir,
}

async fn issue_admin_key(tenancy: &Tenancy) -> String {
    let mut secret = String::new();
    let deliver = |key: &str| {
        secret = key.into();
        Ok(())
    };
    tenancy.issue_admin_key("admin", deliver).await.unwrap();
    secret
}

impl Fixture {
    async fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let ledger = Ledger::open(&directory.path().join("ledger.db")).unwrap();
        let now = Arc::new(Mutex::new(Timestamp::from_second(1_800_000_000).unwrap()));
        let shared = now.clone();
        let tenancy = Tenancy::new(ledger, Vault::new([7; 32]), Arc::new(move || *shared.lock().unwrap()));
        let secret = issue_admin_key(&tenancy).await;
        let operator = tenancy.authenticate(&secret).await.unwrap();
        Self { tenancy, now, operator, _directory: directory }
    }

    fn wait(&self, seconds: u64) {
        *self.now.lock().unwrap() += Duration::from_secs(seconds);
    }

    async fn key(&self, request: CreateKey) -> NewKey {
        self.tenancy.create_key(&self.operator, request, IdempotencyKey::default()).await.unwrap()
    }

    async fn refusal_of(&self, secret: &str) -> String {
        self.tenancy.authenticate(secret).await.unwrap_err().error
    }
}

#[tokio::test]
async fn a_persons_key_makes_no_other_in_its_last_second() {
    let fixture = Fixture::new().await;
    let tenancy = &fixture.tenancy;
    let ada = CreatePerson { name: "ada".into(), ..CreatePerson::default() };
    tenancy.create_person(&fixture.operator, ada, IdempotencyKey::default()).await.unwrap();
    let request = CreateKey { person: Some("ada".into()), expires_in_seconds: Some(1), ..CreateKey::default() };
    let brief = fixture.key(request).await;
    let caller = tenancy.authenticate(&brief.key).await.unwrap();

    *fixture.now.lock().unwrap() += Duration::from_millis(500);
    let made = tenancy.create_key(&caller, CreateKey::default(), IdempotencyKey::default()).await;
    assert_eq!(made.err().unwrap().code, Code::Forbidden);
}

#[tokio::test]
async fn a_key_works_until_it_expires_or_is_revoked() {
    let fixture = Fixture::new().await;
    let Fixture { tenancy, operator, .. } = &fixture;
    let brief = fixture.key(CreateKey { expires_in_seconds: Some(60), ..CreateKey::default() }).await;
    assert_eq!(tenancy.authenticate(&brief.key).await.unwrap().key, brief.record);
    fixture.wait(60);
    assert_eq!(fixture.refusal_of(&brief.key).await, "the API key has expired");

    let revoked = tenancy.revoke_key(operator, brief.record.id.to_string()).await.unwrap();
    assert_eq!(fixture.refusal_of(&brief.key).await, "the API key has been revoked");
    fixture.wait(1);
    assert_eq!(tenancy.revoke_key(operator, brief.record.id.to_string()).await.unwrap(), revoked);
}

#[tokio::test]
async fn issuing_an_admin_key_revokes_the_last_one() {
    let Fixture { tenancy, operator, .. } = &Fixture::new().await;
    let secret = issue_admin_key(tenancy).await;
    assert_eq!(tenancy.caller(operator.key.id.clone()).await.unwrap_err().code, Code::Unauthorized);

    let successor = tenancy.authenticate(&secret).await.unwrap();
    assert!(tenancy.has_admin_key().await.unwrap());
    tenancy.revoke_key(&successor, successor.key.id.to_string()).await.unwrap();
    assert!(!tenancy.has_admin_key().await.unwrap());
}

#[tokio::test]
async fn only_an_operator_reaches_another_organization() {
    let fixture = Fixture::new().await;
    let Fixture { tenancy, operator, .. } = &fixture;
    let request = || CreateOrg { name: "tenant".into(), quota: Quota::default() };
    tenancy.create_org(operator, request(), IdempotencyKey::default()).await.unwrap();
    let again = tenancy.create_org(operator, request(), IdempotencyKey::default()).await;
    assert_eq!(again.unwrap_err().code, Code::Conflict);

    let key =
        fixture.key(CreateKey { org: Some("tenant".into()), role: Some(Role::Admin), ..CreateKey::default() }).await;
    let tenant = tenancy.authenticate(&key.key).await.unwrap();
    assert_eq!(tenancy.org_for(&tenant, Some("default".into())).await.unwrap_err().code, Code::Forbidden);
    assert_eq!(tenancy.revoke_key(&tenant, operator.key.id.to_string()).await.unwrap_err().code, Code::NotFound);
}

#[tokio::test]
async fn each_kind_of_key_meets_only_its_own_needs() {
    use Need::{Administer, Look, Manage, Monitor, Operate, Review, Use};
    let operator = Fixture::new().await.operator;
    let allowed = |role, is_of_operator, sandbox| {
        let mut caller = operator.clone();
        caller.key.role = role;
        caller.org.operator = is_of_operator;
        caller.key.sandbox = sandbox;
        let mut needs = vec![Look, Use, Review, Manage, Administer, Monitor, Operate];
        needs.retain(|need| caller.require(*need).is_ok());
        needs
    };
    assert_eq!(allowed(Role::Admin, true, None), [Look, Use, Review, Manage, Administer, Monitor, Operate]);
    assert_eq!(allowed(Role::Admin, false, None), [Look, Use, Review, Manage, Administer]);
    assert_eq!(allowed(Role::Member, false, None), [Look, Use, Review, Manage]);
    assert_eq!(allowed(Role::ReadOnly, true, None), [Look, Review, Monitor]);
    assert_eq!(allowed(Role::Member, true, Some(SandboxId::generate())), [Look, Use]);
}

#[tokio::test]
async fn a_repeated_request_gets_the_first_reply_for_a_day() {
    let fixture = Fixture::new().await;
    let Fixture { tenancy, operator, .. } = &fixture;
    let Attempt::First(key) = tenancy.attempt(operator, "once", b"request").await.unwrap() else { panic!() };
    let made = tenancy.create_key(operator, CreateKey::default(), key).await.unwrap();

    let Attempt::Repeat(reply) = tenancy.attempt(operator, "once", b"request").await.unwrap() else { panic!() };
    assert_eq!(reply, json!(made));
    assert_eq!(tenancy.attempt(operator, "once", b"other").await.err().unwrap().code, Code::IdempotencyMismatch);

    fixture.wait(24 * 3600 + 1);
    assert!(matches!(tenancy.attempt(operator, "once", b"other").await.unwrap(), Attempt::First(_)));
}

#[tokio::test]
async fn events_are_read_in_order_by_subject_and_as_they_come() {
    let Fixture { tenancy, operator, .. } = &Fixture::new().await;
    let org = &operator.org.id;
    for subject in ["a", "b", "a"] {
        tenancy.log(operator, "tested", subject, json!({})).await.unwrap();
    }
    let of_a: Vec<Event> = tenancy.events(org.clone(), 0, Some("a".into())).try_collect().await.unwrap();
    assert_eq!(Vec::from_iter(of_a.iter().map(|event| event.id)), [2, 4]);

    let mut followed = std::pin::pin!(tenancy.follow_events(operator, org.clone(), 4, None).unwrap());
    let (next, logged) = tokio::join!(followed.next(), tenancy.log(operator, "tested", "c", json!({})));
    logged.unwrap();
    assert_eq!(next.unwrap().unwrap().subject, "c");
}

#[tokio::test]
async fn an_oauth_client_acts_with_a_key_until_its_code_is_replayed() {
    let Fixture { tenancy, operator, .. } = &Fixture::new().await;
    let client = Client { name: "editor".into(), redirect_uris: vec!["app:/back".into()] };
    let client_id = tenancy.client_id(&client).unwrap();
    assert_eq!(tenancy.client(&client_id), Some(client));
    assert_eq!(tenancy.client(&format!("{client_id}x")), None);

    let code = tenancy.authorize(operator, &client_id, digest("verifier"), "app:/back".into()).await.unwrap();
    let proof = || Proof::Code { code: code.clone(), verifier: "verifier".into(), redirect_uri: None };
    let tokens = tenancy.exchange(&client_id, proof()).await.unwrap();
    assert_eq!(tenancy.authenticate_client(&tokens.access).await.unwrap(), *operator);
    assert!(tenancy.authenticate(&tokens.access).await.is_err());

    assert!(tenancy.exchange(&client_id, proof()).await.is_err());
    assert!(tenancy.authenticate_client(&tokens.access).await.is_err());
}
