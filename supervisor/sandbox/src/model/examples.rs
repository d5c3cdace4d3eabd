//! Ordinary values for unit tests to start from.

use jiff::Timestamp;
use mayfly_net::Traffic;
use mayfly_types::{CreateSandbox, Mib, Mount, Sandbox, Visibility};

use crate::model::draft::{CallerDefaults, Draft, InheritedSettings};
use crate::model::record::{MachineRecord, Record};

pub fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

pub fn defaults() -> CallerDefaults {
    CallerDefaults { owner: "ada".into(), keep_hibernated_seconds: Some(60), previews: Visibility::Private }
}

pub fn mount(name: &str) -> Mount {
    Mount { name: name.into(), path: format!("/mnt/{name}"), read_only: false, size_mb: Mib(64), copy: false }
}

pub fn sandbox() -> Sandbox {
    let inherited = InheritedSettings::of_built_in("base");
    Draft::new(CreateSandbox::default(), inherited, defaults(), at(0)).unwrap().sandbox
}

pub fn record() -> Record {
    let machine = MachineRecord {
        id: "m_1".to_owned().into(),
        traffic_before: Traffic::default(),
        cpu_ms_before: 0,
        host_boot_id: "boot".into(),
    };
    Record::new(sandbox(), "key_1".to_owned().into(), machine)
}
