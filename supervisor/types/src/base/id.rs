//! Random, globally unique ids.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Returns bytes from the operating system's random generator.
pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the operating system has a random generator");
    bytes
}

macro_rules! id {
    ($(#[$doc:meta])* $name:ident, $prefix:literal, $bytes:literal) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
        #[serde(transparent)]
        pub struct $name(String);

        impl $name {
            pub fn generate() -> Self {
                Self(format!("{}{}", $prefix, hex::encode(random_bytes::<$bytes>())))
            }

            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl From<String> for $name {
            fn from(text: String) -> Self {
                Self(text)
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

id!(
    /// A sandbox's id. It is unguessable, and fit to be a host name.
    SandboxId, "s", 12
);
id!(
    /// One VMM's life. Host resources carry this id.
    MachineId, "m", 8
);
id!(
    /// A command started in a sandbox.
    ProcessId, "p", 8
);
id!(
    /// An organization.
    OrgId, "o", 8
);
id!(
    /// Names an API key without revealing it.
    KeyId, "k", 8
);
id!(
    /// One supervisor. Everything that it makes on the host has this in its name.
    InstanceId, "", 4
);

/// Makes an id that begins with `kind`, for something that is kept.
pub fn new_id(kind: &str) -> String {
    format!("{kind}{}", hex::encode(random_bytes::<12>()))
}

impl ProcessId {
    pub fn from_seed(seed: &[u8; 32]) -> Self {
        Self(format!("p{}", hex::encode(&seed[..8])))
    }
}

impl OrgId {
    /// The organization that owns the built-in templates and the supervisor's own machines.
    pub fn system() -> Self {
        Self("system".into())
    }
}

impl InstanceId {
    pub fn parse(text: &str) -> Option<Self> {
        let is_hex = text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        if text.len() != 8 || !is_hex {
            return None;
        }
        Some(Self(text.into()))
    }

    /// The id as a number, from which each instance picks ranges that others are unlikely to pick.
    pub fn number(&self) -> u32 {
        u32::from_str_radix(&self.0, 16).unwrap_or_default()
    }

    /// The start of the name of a machine's VMM and cgroup. The machine's id follows it.
    pub fn prefix(&self) -> String {
        format!("mayfly-{self}-")
    }
}
