//! What the E2B SDKs speak, translated to the same sandbox core as /v1.
//!
//! It has two sides. The control plane takes an API key. The other is envd, which E2B serves from inside a sandbox.
//! Here the supervisor serves it, so its tokens never reach a guest.
//!
//! Each layer uses only those above it:
//!
//! | Layer | What it holds |
//! |---|---|
//! | `wire` | E2B's formats: errors, the Connect protocol, a template's steps |
//! | `state` | what both sides share: the host's interfaces, tokens and drafts |
//! | `envd` | the envd proxy: a sandbox's processes, files and ports |
//! | `control` | the control plane's routes |
//! | `front` | [`E2b`], which chooses the side |

mod control;
mod envd;
mod front;
mod state;
mod wire;

pub use control::auth::api_key;
pub use control::listing::{Page, cursor, page};
pub use control::snapshots::{Filter as SnapshotFilter, select as select_snapshots};
pub use envd::proxy::SANDBOX as SANDBOX_HEADER;
pub use front::{Dependencies, E2b, is_addressed};
pub use wire::reply::{Failure, with_status};
