//! Offers hosts for a sandbox. The host's own admission has the last word, so a caller may need several.

use std::collections::BTreeMap;
use std::time::Instant;

use mayfly_types::{Code, Error, Result, random_bytes};

use crate::db::hosts::{self, Search};
use crate::model::host::{Demand, Host};
use crate::state::control::Control;

/// How many samples of hosts are looked at before a placement gives up.
const MOST_SAMPLES: usize = 8;

pub struct Placement {
    demand: Demand,
    labels: BTreeMap<String, String>,
    /// The id of the thing whose files are needed.
    thing: Option<String>,
    /// The ids of the hosts that have been looked at.
    seen: Vec<String>,
    /// The hosts that have yet to be offered. The best is last.
    ranked: Vec<Host>,
    samples: usize,
    /// Why the last host that did not suit could not.
    obstacle: Option<Error>,
}

impl Placement {
    pub fn new(demand: Demand, labels: BTreeMap<String, String>, thing: Option<String>) -> Self {
        Self { demand, labels, thing, seen: Vec::new(), ranked: Vec::new(), samples: 0, obstacle: None }
    }

    pub fn rule_out(&mut self, host: &Host) {
        self.seen.push(host.id.clone());
    }

    /// Gives the best host that has not been offered yet.
    pub async fn next(&mut self, control: &Control) -> Result<Option<Host>> {
        let began = (self.samples == 0).then(Instant::now);
        while self.ranked.is_empty() && self.samples < MOST_SAMPLES {
            self.samples += 1;
            if !self.take_sample(control).await? {
                break;
            }
        }
        if let Some(began) = began {
            control.stats.placement.observe(began.elapsed().as_secs_f64());
        }
        Ok(self.ranked.pop())
    }

    /// Ranks a few more hosts, and tells whether there were any.
    async fn take_sample(&mut self, control: &Control) -> Result<bool> {
        let start = f64::from(u32::from_le_bytes(random_bytes())) / f64::from(u32::MAX);
        let search = Search { labels: &self.labels, thing: self.thing.as_deref(), not_these: &self.seen };
        let mut candidates = hosts::sample(&control.db().await?, &search, start).await?;
        let was_any = !candidates.is_empty();

        candidates.sort_by(|one, other| {
            let [one, other] =
                [one, other].map(|candidate| self.demand.cost(&candidate.report.load, candidate.has_files));
            other.total_cmp(&one)
        });
        for candidate in candidates {
            if self.seen.contains(&candidate.host.id) {
                continue;
            }
            self.rule_out(&candidate.host);
            match self.demand.obstacle(&candidate.report) {
                Some(obstacle) => self.obstacle = Some(obstacle),
                None => self.ranked.push(candidate.host),
            }
        }
        Ok(was_any)
    }

    /// Says why no host was offered.
    pub async fn refusal(self, control: &Control) -> Result<Error> {
        if let Some(obstacle) = self.obstacle {
            return Ok(obstacle);
        }
        let mut hosts = hosts::describe(&control.db().await?, None).await?;
        let has_any = !hosts.is_empty();
        hosts.retain(|host| self.labels.iter().all(|(name, value)| host.labels.get(name) == Some(value)));
        Ok(if has_any && hosts.is_empty() {
            Code::Unsupported.with("no host of the fleet has all of `host_labels`")
        } else if hosts.iter().any(|host| host.draining) {
            Code::HostDraining.with("every host that could take it is draining for maintenance, or is unreachable")
        } else {
            Code::NotReady.with("no host that could take it is reachable")
        })
    }
}
