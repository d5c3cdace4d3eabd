//! Where the time of a create or a destroy went.

use std::time::{Duration, Instant};

/// Phases that follow one another with no gap, so that they add up to the whole.
pub struct Trace {
    last: Instant,
    pub phases: Vec<Phase>,
}

pub struct Phase {
    pub name: &'static str,
    pub took: Duration,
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

    /// Ends a phase, and gives it all the time since the last one ended.
    pub fn lap(&mut self, name: &'static str) {
        let now = Instant::now();
        self.phases.push(Phase { name, took: now - self.last });
        self.last = now;
    }
}
