//! Pins each stored type to the JSON that released versions write.

use serde::de::DeserializeOwned;

use super::*;

const RECORD: &str = r#"{
    "sandbox": {
        "id": "sb_1", "template": "web", "cpu": 2, "memory_mb": 1024, "disk_mb": 2048, "status": "running",
        "created_at": "2026-01-01T00:00:00Z", "metadata": {"team": "red"}, "boot_ms": 41, "boot_mode": "snapshot",
        "ttl_seconds": 300, "expires_at": "2026-01-02T00:00:00Z",
        "network": {"egress": "allow", "allow": ["example.com"]},
        "persistent": true, "owner": "ada", "keep_hibernated_seconds": 60,
        "volumes": [{"name": "data", "path": "/data", "read_only": true, "size_mb": 64, "copy": false}],
        "previews": "public", "from_snapshot": "snap_1", "forked_from": "sb_0", "tree_id": "tree_1",
        "template_digest": "sha256:00", "user": "app", "workdir": "/srv",
        "source": {
            "repository": "site", "url": "https://example.com/site", "commit": "abc", "branch": "main",
            "pull_request": 7, "trusted": true
        },
        "purpose": "run_1",
        "connections": [{"name": "api", "methods": ["GET"], "paths": ["/v1"], "tools": ["search"]}],
        "in_memory": true, "lease": {"wakes_on_use": true, "keeps_memory": false}, "wakes_cold": true
    },
    "key": "key_1", "machine": "m_1", "traffic_before": {"egress": 1, "ingress": 2}, "cpu_ms_before": 3,
    "host_boot_id": "boot", "secrets": "c2VjcmV0cw", "reply": "reply_1", "variables": "dmFyaWFibGVz",
    "origin": {
        "boot": [
            "1111111111111111111111111111111111111111111111111111111111111111",
            "2222222222222222222222222222222222222222222222222222222222222222",
            "3333333333333333333333333333333333333333333333333333333333333333"
        ],
        "is_stored": true, "memory": "4444444444444444444444444444444444444444444444444444444444444444",
        "software": {"vmm": "qemu", "kernel": "6.1", "devices": "1"}, "accelerator": "kvm"
    },
    "paused": true,
    "woken": ["2026-01-01T01:00:00Z", {
        "cpu_ms": 1, "memory_mib_seconds": 2, "storage_mib_seconds": 3, "egress_bytes": 4, "ingress_bytes": 5,
        "cost_micros": 6
    }],
    "console_tail": "login:"
}"#;

const ACCUMULATOR: &str = r#"{
    "metrics": {
        "cpu_ms": 1, "memory_mib_seconds": 2, "storage_mib_seconds": 3, "egress_bytes": 4, "ingress_bytes": 5,
        "cost_micros": 6,
        "guest": {
            "cpu_ms": 7, "peak_memory_bytes": 8, "disk_used_bytes": 9, "oom_kills": 10, "memory_used_bytes": 11,
            "memory_cached_bytes": 12, "read_at": "2026-01-01T00:00:00Z"
        }
    },
    "stored_at": "2026-01-01T00:00:01Z", "storage_carry": 13, "cost_carry": 14
}"#;

const ENDING: &str = r#"{
    "reason": "idle", "console_tail": "bye", "notes": ["note"],
    "kept": [{"kind": "snapshot", "name": "snap_1", "expires_at": "2026-01-02T00:00:00Z"}]
}"#;

/// Reads `json`, passes it through the type that the supervisor works with, and expects the same bytes back.
fn assert_round_trip<S: Serialize + DeserializeOwned>(json: &str, through: impl FnOnce(S) -> S) {
    let compact: String = json.split_whitespace().collect();
    let stored = serde_json::from_str(&compact).unwrap();
    assert_eq!(serde_json::to_string(&through(stored)).unwrap(), compact);
}

#[test]
fn a_record_keeps_its_bytes() {
    assert_round_trip(RECORD, |stored: StoredRecord| Record::from(stored).into());
}

#[test]
fn an_accumulator_keeps_its_bytes() {
    assert_round_trip(ACCUMULATOR, |stored: StoredAccumulator| UsageAccumulator::from(stored).into());
}

#[test]
fn an_ending_keeps_its_bytes() {
    assert_round_trip(ENDING, |stored: StoredEnding| stored.into_ending(Timestamp::UNIX_EPOCH).into());
}

#[test]
fn a_record_needs_none_of_the_fields_that_have_defaults() {
    let json = r#"{
        "sandbox": {
            "id": "sb_1", "template": "base", "cpu": 1, "memory_mb": 512, "disk_mb": 4096, "status": "running",
            "created_at": "2026-01-01T00:00:00Z", "metadata": {}, "ttl_seconds": 300, "network": {"egress": "allow"}
        },
        "key": "key_1", "machine": "m_1", "traffic_before": {"egress": 0, "ingress": 0}, "host_boot_id": "boot"
    }"#;
    let record = Record::from(serde_json::from_str::<StoredRecord>(json).unwrap());

    assert_eq!(record.status(), Status::Running);
    assert!(record.origin.is_none());
    assert!(!record.sandbox.persistent);
}
