//! Tests that boot the real image under OVMF. All but one are ignored, and run by `./dev appliance-tests`.
#![allow(clippy::unwrap_used, reason = "helpers of tests fail as tests do")]

mod configuration;
mod databases;
mod drivers;
mod fleet;
mod install;
mod netboot;
mod packs;
mod secure_boot;
mod service;
mod update;
