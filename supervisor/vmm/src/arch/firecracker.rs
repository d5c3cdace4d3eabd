//! Firecracker's options for an x86 guest.

use serde_json::{Value, json};

/// The guest kernel's command line. A reboot or a panic ends the VMM, and the console says which it was.
pub const KERNEL_ARGUMENTS: &str = "console=ttyS0 loglevel=5 panic=-1 reboot=k pci=off i8042.nokbd i8042.noaux \
                                    no_timer_check rcupdate.rcu_cpu_stall_suppress=1";

/// Gives the body of `PUT /cpu-config`. A guest gets no virtualization of its own: neither VT-x nor AMD-V.
pub fn cpu_config() -> Value {
    let without_vmx = clear_ecx_bit("0x1", 5);
    let without_svm = clear_ecx_bit("0x80000001", 2);
    json!({"cpuid_modifiers": [without_vmx, without_svm]})
}

/// Gives a modifier that clears one bit of ECX in a CPUID leaf, and leaves the other bits as they are.
fn clear_ecx_bit(leaf: &str, bit: usize) -> Value {
    let bitmap = format!("0b{}0{}", "x".repeat(31 - bit), "x".repeat(bit));
    json!({"leaf": leaf, "subleaf": "0x0", "flags": 0, "modifiers": [{"register": "ecx", "bitmap": bitmap}]})
}
