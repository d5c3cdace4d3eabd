//! The steps in a sandbox's life that take more than its own state driver has.
//!
//! An [`order`] that has passed [`admission`] is carried out by [`create`], with a spare if it can [`claim`] one.
//! [`transitions`] pause, hibernate and wake a sandbox, and the [`saver`] serves those, [`snapshots`] and [`forks`].
//! After a restart, [`recovery`] gives every sandbox a state driver again.

pub mod admission;
pub mod claim;
mod commits;
pub mod create;
pub mod databases;
pub mod destroy;
pub mod external;
pub mod forks;
pub mod hibernate;
mod instant;
pub mod order;
mod pause;
pub mod recovery;
mod room;
pub mod saver;
pub mod shutdown;
pub mod snapshots;
pub mod transitions;
pub mod wake;
