//! Prometheus metrics.

use std::time::Duration;

use mayfly_types::{ByteCount, Error, Reason, Result, Status, wire_name};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use crate::model::admission::Promised;
use crate::model::trace::Trace;

/// A metric with one label. Every value of the label is one of our own words.
type By<M> = Family<[(&'static str, String); 1], M>;
type Phases = Family<[(&'static str, &'static str); 2], Histogram, fn() -> Histogram>;

/// The supervisor's counters, histograms and gauges.
pub struct Stats {
    registry: Registry,
    creates: By<Counter>,
    create_seconds: Histogram,
    destroys: By<Counter>,
    destroy_seconds: Histogram,
    phases: Phases,
    spares: Gauge,
    failed_disposals: Counter,
    findings: By<Gauge>,
    sandboxes: By<Gauge>,
    promised: By<Gauge>,
    draining: Gauge,
    disk_free: Gauge,
    disk_promised: Gauge,
    disk_low: Gauge,
    stalled: Gauge,
}

/// What is measured at the moment of a scrape.
pub struct Gauges {
    /// The status of each sandbox.
    pub statuses: Vec<Status>,
    pub promised: Promised,
    pub spares: usize,
    pub is_draining: bool,
    pub disk_free: ByteCount,
    /// What disks, volumes and scratch drives have been promised.
    pub disk_promised: ByteCount,
    pub is_disk_low: bool,
    pub stalled: usize,
}

struct Registrar(Registry);

impl Registrar {
    fn add<M: Metric + Clone>(&mut self, name: &str, help: &str, metric: M) -> M {
        self.0.register(name, help, metric.clone());
        metric
    }
}

fn operation_histogram() -> Histogram {
    Histogram::new(exponential_buckets(0.005, 2.0, 14))
}

fn phase_histogram() -> Histogram {
    Histogram::new(exponential_buckets(0.00025, 4.0, 9))
}

impl Default for Stats {
    fn default() -> Self {
        let mut metrics = Registrar(Registry::with_prefix("mayfly"));
        let phases = Phases::new_with_constructor(phase_histogram);
        Self {
            creates: metrics.add("creates", "Creates, by result: ok or an error's code", By::default()),
            create_seconds: metrics.add("create_seconds", "How long successful creates took", operation_histogram()),
            destroys: metrics.add("destroys", "Sandboxes confirmed destroyed, by reason", By::default()),
            destroy_seconds: metrics.add(
                "destroy_seconds",
                "How long the disposal that confirmed each took",
                operation_histogram(),
            ),
            phases: metrics.add("phase_seconds", "Each phase of creates and destroys", phases),
            spares: metrics.add("spares", "Machines that wait in the pools", Gauge::default()),
            failed_disposals: metrics.add(
                "failed_disposals",
                "Attempts at disposal that left something",
                Counter::default(),
            ),
            findings: metrics.add("audit_findings", "What the last audit found, by problem", By::default()),
            sandboxes: metrics.add("sandboxes", "Sandboxes, by status", By::default()),
            promised: metrics.add("promised_bytes", "What sandboxes have been promised, by resource", By::default()),
            draining: metrics.add("drain_mode", "1 while creates are refused for maintenance", Gauge::default()),
            disk_free: metrics.add("disk_free_bytes", "Free room on the data directory's disk", Gauge::default()),
            disk_promised: metrics.add(
                "disk_promised_bytes",
                "The sizes of all disks, volumes and scratch drives",
                Gauge::default(),
            ),
            disk_low: metrics.add("disk_low", "1 while less than twice the disk's reserve is free", Gauge::default()),
            stalled: metrics.add(
                "stalled_sandboxes",
                "Sandboxes that wait for room on the host's disk",
                Gauge::default(),
            ),
            registry: metrics.0,
        }
    }
}

impl Stats {
    pub fn count_create<T>(&self, result: &Result<T>, took: Duration) {
        let word = match result {
            Ok(_) => "ok".into(),
            Err(error) => wire_name(&error.code),
        };
        self.creates.get_or_create(&[("result", word)]).inc();
        if result.is_ok() {
            self.create_seconds.observe(took.as_secs_f64());
        }
    }

    pub fn count_destroy(&self, reason: Reason, took: Duration) {
        self.destroys.get_or_create(&[("reason", wire_name(&reason))]).inc();
        self.destroy_seconds.observe(took.as_secs_f64());
    }

    pub fn count_failed_disposal(&self) {
        self.failed_disposals.inc();
    }

    pub fn observe_phases(&self, operation: &'static str, trace: &Trace) {
        for phase in &trace.phases {
            let labels = [("operation", operation), ("phase", phase.name)];
            self.phases.get_or_create(&labels).observe(phase.took.as_secs_f64());
        }
    }

    pub fn set_findings(&self, problem: &str, count: usize) {
        self.findings.get_or_create(&[("problem", problem.into())]).set(count as i64);
    }

    /// Gives every metric in the OpenMetrics text format.
    pub fn scrape(&self, gauges: Gauges) -> Result<String> {
        for status in [Status::Creating, Status::Running, Status::Paused, Status::Hibernated, Status::Draining] {
            let count = gauges.statuses.iter().filter(|found| **found == status).count();
            self.sandboxes.get_or_create(&[("status", wire_name(&status))]).set(count as i64);
        }
        for (resource, size) in [("memory", gauges.promised.memory), ("disk", gauges.promised.disk)] {
            self.promised.get_or_create(&[("resource", resource.into())]).set(size.bytes().0 as i64);
        }
        self.spares.set(gauges.spares as i64);
        self.draining.set(gauges.is_draining.into());
        self.disk_free.set(gauges.disk_free.0 as i64);
        self.disk_promised.set(gauges.disk_promised.0 as i64);
        self.disk_low.set(gauges.is_disk_low.into());
        self.stalled.set(gauges.stalled as i64);

        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry).map_err(Error::internal)?;
        Ok(text)
    }
}
