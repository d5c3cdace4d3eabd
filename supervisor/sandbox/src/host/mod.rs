//! TODO

pub mod restore;
pub mod stats;
pub mod external;
pub mod platform;
pub mod paths;
pub mod site;
pub mod context;
