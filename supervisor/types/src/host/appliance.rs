//! The appliance's own routes, and what its supervisor and its host agent tell each other.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::api::admin::health::{Accelerator, Ready};
use crate::api::sandbox::origin::OPTIONAL_TEMPLATES;
use crate::base::error::Error;
use crate::base::id::SandboxId;
use crate::base::wire::{switch, wire_name};
use crate::host::platform::Software;

/// The host agent reads one [`Order`] here as a line of JSON, then its body. It answers with a `Result` in the same way.
pub const AGENT_SOCKET: &str = "/run/mayfly/agent.sock";
/// The file that holds a [`SupervisorState`].
pub const SUPERVISOR_STATE: &str = "/run/mayflyd/state.json";
/// This file exists once the present boot can no longer be rolled back automatically.
pub const BOOT_IS_GOOD: &str = "/run/mayfly/good";
/// The largest update bundle or pack.
pub const MAX_BUNDLE_BYTES: u64 = 2 << 30;
/// The built-in templates that are not in the appliance's root. Each comes in a pack.
pub const PACKED_TEMPLATES: [&str; 4] = OPTIONAL_TEMPLATES;

/// The names of the files that `netboot.efi` fetches from beside itself.
pub mod netboot_files {
    pub const ROOT: &str = "mayfly.root";
    pub const VERITY: &str = "mayfly.verity";
    /// The kernel that an install puts on the disk.
    pub const UKI: &str = "mayfly.uki";
}

/// Gives the name of the file that holds a template's pack.
pub fn pack_file_name(template: &str) -> String {
    format!("{template}.pack")
}

/// Up to four numbers, joined by dots.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(into = "String", try_from = "String")]
#[schema(value_type = String)]
pub struct Version(Vec<u32>);

impl FromStr for Version {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let refusal = || Error::invalid(format!("{text:.40?} is not a version such as 1.2.3"));
        let numbers: Result<Vec<u32>, _> = text.split('.').map(str::parse).collect();
        let version = Self(numbers.map_err(|_| refusal())?);
        // A version must fit in a partition's label, and have only one spelling.
        if version.0.len() > 4 || text.len() > 28 || version.to_string() != text {
            return Err(refusal());
        }
        Ok(version)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let numbers: Vec<_> = self.0.iter().map(u32::to_string).collect();
        f.pad(&numbers.join("."))
    }
}

impl TryFrom<String> for Version {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<Version> for String {
    fn from(version: Version) -> Self {
        version.to_string()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    Good,
    /// It has not run a sandbox yet.
    OnTrial,
    /// It failed its trial, or was rolled back. It is not booted again.
    Bad,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Installed {
    pub version: Version,
    pub standing: Standing,
}

/// A pack that the host takes a built-in template from.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct TemplatePack {
    pub template: String,
    /// The version of the image that it was built with.
    pub version: Version,
    /// Whether it is on the data partition. Otherwise it came with the version that runs.
    pub added: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum DataPlace {
    /// Nothing survives a reboot.
    #[default]
    Memory,
    Disk,
    EncryptedDisk,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SupervisorState {
    pub ready: Option<Ready>,
    /// Whether it has run a sandbox since it started.
    pub proven: bool,
    pub problem: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct HostStatus {
    pub hostname: String,
    pub version: Version,
    /// `ready` once a sandbox has run; `failed`; or else what it is busy with.
    pub state: String,
    pub problems: Vec<String>,
    pub urls: Vec<String>,
    /// The fingerprint of the appliance's own authority, or of the operator's certificate.
    pub tls_fingerprint: Option<String>,
    pub accelerator: Option<Accelerator>,
    /// Why this machine has no KVM.
    pub no_kvm: Option<String>,
    /// A disk, or `network`.
    pub booted_from: String,
    pub secure_boot: bool,
    pub data: DataPlace,
    /// Where the configuration came from.
    pub configuration: Option<String>,
    /// Newest first. Empty unless the appliance is installed.
    pub installed: Vec<Installed>,
    /// The packs in use. `base` needs none.
    #[serde(default)]
    pub packs: Vec<TemplatePack>,
    pub clock: jiff::Timestamp,
    pub clock_synchronized: bool,
    pub boot_id: String,
}

impl HostStatus {
    /// Lists the status for people, as labels and values. It does not change with the time alone.
    pub fn facts(&self) -> Vec<(&'static str, String)> {
        let mut facts =
            vec![("Host", self.hostname.clone()), ("Version", self.version.to_string()), ("State", self.state.clone())];
        for problem in &self.problems {
            facts.push(("Problem", problem.clone()));
        }
        for url in &self.urls {
            facts.push(("API", url.clone()));
        }
        if self.urls.is_empty() {
            facts.push(("API", "no network address yet".into()));
        }
        if let Some(fingerprint) = &self.tls_fingerprint {
            facts.push(("TLS", fingerprint.clone()));
        }
        facts.push(("Guests", self.describe_guests()));
        let secure_boot = if self.secure_boot { "on" } else { "off" };
        facts.push(("Boot", format!("from {}, Secure Boot {secure_boot}", self.booted_from)));
        facts.push(("Data", self.describe_data().into()));
        facts.push(("Config", self.configuration.clone().unwrap_or("none".into())));
        facts.push(("Clock", self.describe_clock()));
        for TemplatePack { template, version, added } in &self.packs {
            let origin = if *added { ", added" } else { "" };
            facts.push(("Pack", format!("{template} (version {version}{origin})")));
        }
        for installed in &self.installed {
            let standing = wire_name(&installed.standing).replace('_', " ");
            facts.push(("Installed", format!("{} ({standing})", installed.version)));
        }
        facts
    }

    fn describe_guests(&self) -> String {
        match (self.accelerator, &self.no_kvm) {
            (Some(Accelerator::Kvm), _) => "run on KVM".into(),
            (Some(Accelerator::Tcg), why) => {
                let why = why.as_deref().unwrap_or("as configured");
                format!("EMULATED, which is slow and no security boundary: {why}")
            }
            (None, Some(why)) => format!("NO KVM: {why}"),
            (None, None) => "not tried yet".into(),
        }
    }

    fn describe_data(&self) -> &'static str {
        match self.data {
            DataPlace::Memory => "in memory: nothing survives a reboot",
            DataPlace::Disk => "on disk",
            DataPlace::EncryptedDisk => "on disk, encrypted",
        }
    }

    fn describe_clock(&self) -> String {
        if self.clock_synchronized {
            return "synchronized".into();
        }
        format!("not synchronized; it says {}", self.clock.strftime("%F"))
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct JournalFilter {
    /// Only the lines of this systemd unit, such as `mayflyd`.
    pub unit: Option<String>,
    /// Only the lines about this sandbox.
    pub sandbox: Option<String>,
    /// How many of the latest lines; 200 by default.
    pub lines: Option<u64>,
    /// `true` or `1` goes on as more are written.
    #[serde(deserialize_with = "switch")]
    pub follow: bool,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct HostConfigText {
    pub toml: String,
    /// The signature that `mayfly host sign-config` wrote, in hexadecimal.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signature: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct UpdateOptions {
    /// `true` or `1` takes a version older than the one that runs.
    #[serde(deserialize_with = "switch")]
    pub force: bool,
    /// `true` or `1` goes ahead although the new version could not resume some sandboxes' memory.
    #[serde(deserialize_with = "switch")]
    pub strand: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Reboot {
    /// Goes ahead although that destroys running sandboxes. Persistent ones are hibernated either way.
    pub interrupt: bool,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Reset {
    /// The host's name, so that the wrong machine is not erased.
    pub hostname: String,
    /// The configuration to start again with; empty for none. By default the present one is kept.
    pub toml: Option<String>,
    /// The signature of `toml`, in hexadecimal.
    pub signature: Option<String>,
    /// Goes ahead although that forgets what has not been confirmed gone, such as outside resources.
    #[serde(default)]
    pub force: bool,
}

/// What a change to the host has done.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct HostChange {
    pub message: String,
    /// The version that boots next, after an update or a rollback.
    pub version: Option<Version>,
    pub rebooting: bool,
}

/// A request from the supervisor to the host agent.
#[derive(Serialize, Deserialize)]
pub enum Order {
    Status,
    Journal {
        unit: Option<String>,
        sandbox: Option<String>,
        lines: u64,
        follow: bool,
    },
    Config,
    SetConfig(HostConfigText),
    Authority,
    RecoveryKey,
    /// Installs the bundle that follows as the body.
    Update {
        force: bool,
        /// The sandboxes that must be able to resume after it, and what each was saved with.
        hibernated: Vec<(SandboxId, Software)>,
    },
    /// Keeps and uses the pack that follows as the body.
    AddPack,
    RemovePack {
        template: String,
    },
    Rollback,
    Reboot,
    /// Erases the host. Without `go`, the request is only checked.
    Reset {
        request: Reset,
        go: bool,
    },
    /// Collects a support bundle, with this report from the supervisor in it.
    SupportBundle(serde_json::Value),
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_version_has_one_spelling(text in "[0-9+.]{0,12}") {
            prop_assert!(text.parse::<Version>().ok().is_none_or(|version| version.to_string() == text));
        }
    }

    #[test]
    fn versions_compare_by_their_numbers() {
        let ascending = ["0.9", "0.10", "0.10.0", "0.10.0.2", "1"].map(|text| text.parse::<Version>().unwrap());
        assert!(ascending.is_sorted_by(|a, b| a < b));
        assert!(["", "1.", "v1", "01", "1.2.3.4.5", "1-rc"].iter().all(|text| text.parse::<Version>().is_err()));
    }
}
