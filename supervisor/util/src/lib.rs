//! Small tools that every supervisor crate may use. None of them knows about sandboxes, the ledger or the store.

mod clock;
pub mod convert;
pub mod failpoint;
mod file_size;
mod keyed_mutex;
mod low_priority;
mod mutex;
mod queue;
mod shares;
mod task;

pub use clock::{Clock, system_clock};
pub use file_size::allocated_bytes;
pub use keyed_mutex::{KeyedGuard, KeyedMutex};
pub use low_priority::at_low_priority;
pub use mutex::lock;
pub use queue::{BoundedQueue, Turn};
pub use shares::{Share, Shares};
pub use task::{ExitOnPanic, answer_if_awaited, blocking, detached, run_blocking};
