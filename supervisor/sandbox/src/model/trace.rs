//! Where the time of a create or a destroy went.

use std::time::{Duration, Instant};

/// Phases that follow one another with no gap, so that they add up to the whole.
pub struct Trace {
    last: Instant,
    pub phases: Vec<(&'static str, Duration)>,
}

impl Default for Trace {
    fn default() -> Self {
        Self::since(Instant::now())
    }
}

impl Trace {
    pub fn since(began: Instant) -> Self {
        Self { last: began, phases: Vec::new() }
    }

    /// Gives `phase` all the time since the last one ended.
    pub fn lap(&mut self, phase: &'static str) {
        let began = std::mem::replace(&mut self.last, Instant::now());
        self.phases.push((phase, self.last - began));
    }
}
