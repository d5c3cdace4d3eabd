//! Commands that provision and run appliances, one or many.

pub mod appliance;
pub mod fleet;
pub mod provision;
pub mod pxe;
