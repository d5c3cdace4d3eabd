//! Commands that provision and run appliances.

pub mod appliance;
pub mod provision;
pub mod pxe;
