//! The settings that take one of a few words. The comments on the variants are the text of `--help`.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum AcceleratorChoice {
    /// KVM if it can boot a guest, else emulation
    Auto,
    /// KVM, or refuse to start
    Kvm,
    /// Software emulation
    Tcg,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum VmmChoice {
    /// On KVM, or under emulation
    Qemu,
    /// On KVM only
    Firecracker,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum OnStop {
    /// Leave them running for the next supervisor to adopt
    Keep,
    /// Destroy them, with receipts
    Destroy,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum LogFormat {
    /// The journal under systemd, else text on standard error
    Auto,
    /// One JSON object a line, on standard error
    Json,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum LauncherChoice {
    /// `systemd` when the supervisor is a service of `Type=notify`, else `child`
    Auto,
    /// Each VM is a transient unit
    Systemd,
    /// Each VM is in a cgroup that the supervisor makes
    Child,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Pooling {
    /// Each create makes its own machine
    Off,
    /// VMMs are started ahead, with guests that have not run
    Started,
    /// Their guests have also run a command
    Warm,
}
