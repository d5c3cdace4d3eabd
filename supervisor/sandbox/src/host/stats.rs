//! Prometheus metrics.

use std::time::Duration;

use mayfly_types::{Error, Result, Status, wire_name};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use serde::Serialize;

use crate::service::front::Sandboxes;
use crate::model::trace::Trace;

/// Every label's value is one of our own words.
type By<M> = Family<[(&'static str, String); 1], M>;
type Phases = Family<[(&'static str, &'static str); 2], Histogram, fn() -> Histogram>;

pub struct Stats {
    registry: Registry,
    creates: By<Counter>,
    create_seconds: Histogram,
    destroys: By<Counter>,
    destroy_seconds: Histogram,
    phases: Phases,
    spares: Gauge,
    pub failed_disposals: Counter,
    findings: By<Gauge>,
    sandboxes: By<Gauge>,
    promised: By<Gauge>,
    draining: Gauge,
}

impl Default for Stats {
    fn default() -> Self {
        fn add<M: prometheus_client::registry::Metric + Clone>(
            registry: &mut Registry,
            name: &str,
            help: &str,
            metric: M,
        ) -> M {
            registry.register(name, help, metric.clone());
            metric
        }
        let mut registry = Registry::with_prefix("mayfly");
        let seconds = || Histogram::new(exponential_buckets(0.005, 2.0, 14));
        let brief: fn() -> Histogram = || Histogram::new(exponential_buckets(0.00025, 4.0, 9));
        let r = &mut registry;
        Self {
            creates: add(r, "creates", "Creates, by result: ok or an error's code", By::default()),
            create_seconds: add(r, "create_seconds", "How long successful creates took", seconds()),
            destroys: add(r, "destroys", "Sandboxes confirmed destroyed, by reason", By::default()),
            destroy_seconds: add(r, "destroy_seconds", "How long the disposal that confirmed each took", seconds()),
            phases: add(r, "phase_seconds", "Each phase of creates and destroys", Family::new_with_constructor(brief)),
            spares: add(r, "spares", "Machines that wait in the pools", Gauge::default()),
            failed_disposals: add(
                r,
                "failed_disposals",
                "Attempts at disposal that left something",
                Counter::default(),
            ),
            findings: add(r, "audit_findings", "What the last audit found, by problem", By::default()),
            sandboxes: add(r, "sandboxes", "Sandboxes, by status", By::default()),
            promised: add(r, "promised_bytes", "What sandboxes have been promised, by resource", By::default()),
            draining: add(r, "drain_mode", "1 while creates are refused for maintenance", Gauge::default()),
            registry,
        }
    }
}

impl Stats {
    pub fn created<T>(&self, result: &Result<T>, took: Duration) {
        let word = result.as_ref().map_or_else(|error| wire_name(&error.code), |_| "ok".into());
        self.creates.get_or_create(&[("result", word)]).inc();
        if result.is_ok() {
            self.create_seconds.observe(took.as_secs_f64());
        }
    }

    pub fn destroyed(&self, reason: &impl Serialize, took: Duration) {
        self.destroys.get_or_create(&[("reason", wire_name(reason))]).inc();
        self.destroy_seconds.observe(took.as_secs_f64());
    }

    pub fn traced(&self, operation: &'static str, trace: &Trace) {
        for (phase, took) in &trace.phases {
            self.phases.get_or_create(&[("operation", operation), ("phase", phase)]).observe(took.as_secs_f64());
        }
    }

    pub fn found(&self, problem: &str, count: usize) {
        self.findings.get_or_create(&[("problem", problem.into())]).set(count as i64);
    }
}

impl Sandboxes {
    /// In the OpenMetrics text format.
    pub fn scrape(&self) -> Result<String> {
        let stats = &self.stats;
        let entries = self.entries();
        let promised = self.admission.promised();
        for status in [Status::Creating, Status::Running, Status::Paused, Status::Hibernated, Status::Draining] {
            let count = entries.iter().filter(|entry| entry.status() == status).count();
            stats.sandboxes.get_or_create(&[("status", wire_name(&status))]).set(count as i64);
        }
        for (resource, size) in [("memory", promised.memory), ("disk", promised.disk)] {
            stats.promised.get_or_create(&[("resource", resource.into())]).set(size.bytes().0 as i64);
        }
        stats.spares.set(self.pools.list().len() as i64);
        stats.draining.set(self.drain_state().draining.into());
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &stats.registry).map(|()| text).map_err(Error::internal)
    }
}
