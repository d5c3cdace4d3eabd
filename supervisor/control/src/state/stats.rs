//! What one control plane measures of its own work.

use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

pub struct Stats {
    /// The seconds that it takes to choose the first host for a sandbox.
    pub placement: Histogram,
    /// The seconds that it takes to find a sandbox in the directory.
    pub lookup: Histogram,
}

impl Default for Stats {
    fn default() -> Self {
        let histogram = || Histogram::new(exponential_buckets(0.000_125, 2.0, 14));
        Self { placement: histogram(), lookup: histogram() }
    }
}
