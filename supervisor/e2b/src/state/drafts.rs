//! The builds that an SDK has named but not yet started, and their files. They are kept in memory, for a while.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use mayfly_templates::Spool;
use mayfly_types::{BuildTemplate, Code, OrgId, Result};
use mayfly_util::lock;

/// How many drafts an organization may have, and how many files.
const MAX_PER_ORG: usize = 10_000;

type Named<T> = HashMap<(OrgId, String), Arc<T>>;

/// Values by organization and name, each forgotten after a while.
pub struct ExpiringMap<T>(Arc<Mutex<Named<T>>>);

impl<T> Default for ExpiringMap<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T: Send + Sync + 'static> ExpiringMap<T> {
    pub fn get(&self, org: &OrgId, name: &str) -> Option<Arc<T>> {
        lock(&self.0).get(&(org.clone(), name.into())).cloned()
    }

    pub fn all_of(&self, org: &OrgId) -> Vec<Arc<T>> {
        lock(&self.0).iter().filter(|((owner, _), _)| owner == org).map(|(_, value)| value.clone()).collect()
    }

    pub fn remove(&self, org: &OrgId, name: &str) {
        lock(&self.0).remove(&(org.clone(), name.into()));
    }

    pub fn put(&self, org: &OrgId, name: &str, value: T, life: Duration) -> Result<()> {
        let key = (org.clone(), name.to_owned());
        let value = Arc::new(value);
        let mut all = lock(&self.0);
        if !all.contains_key(&key) && all.keys().filter(|(owner, _)| owner == org).count() >= MAX_PER_ORG {
            return Err(
                Code::QuotaExceeded.with(format!("the organization has {MAX_PER_ORG} recent builds or uploads"))
            );
        }
        let map = self.0.clone();
        let own = Arc::downgrade(&value);
        all.insert(key.clone(), value);
        tokio::spawn(async move {
            tokio::time::sleep(life).await;
            let mut all = lock(&map);
            if all.get(&key).is_some_and(|value| Arc::as_ptr(value) == own.as_ptr()) {
                all.remove(&key);
            }
        });
        Ok(())
    }
}

pub struct Draft {
    pub form: BuildTemplate,
    /// The build's id, and the step of each line of its Dockerfile.
    pub started: tokio::sync::OnceCell<(String, Vec<usize>)>,
}

#[derive(Default)]
pub struct Drafts {
    pub drafts: ExpiringMap<Draft>,
    /// The uploaded files, by their template and their hash.
    pub files: ExpiringMap<Spool>,
}
