//! The resources that a VMM may use.

use mayfly_types::Mib;

pub struct Limits {
    /// Processor time, where 100 is one processor.
    pub cpu_percent: u64,
    pub memory: Mib,
    pub may_swap: bool,
    /// The most threads and processes.
    pub tasks: u64,
}
