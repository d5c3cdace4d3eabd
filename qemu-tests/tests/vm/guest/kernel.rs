//! What the guest's kernel offers.

use std::collections::BTreeSet;

use mayfly_qemu_tests::{Rig, assert_contains};
use serde_json::json;

/// What moby's contrib/check-config.sh calls necessary or optional on Linux 6.12, less what docs/guest.md leaves out.
const DOCKER: &str = "BLK_CGROUP BLK_DEV_THROTTLING BRIDGE BRIDGE_NETFILTER BRIDGE_VLAN_FILTERING CFS_BANDWIDTH CGROUPS
    CGROUP_BPF CGROUP_HUGETLB CGROUP_NET_PRIO CGROUP_PERF CGROUP_PIDS CGROUP_SCHED CRYPTO CRYPTO_AEAD CRYPTO_GCM
    CRYPTO_GHASH CRYPTO_SEQIV DUMMY EXT4_FS EXT4_FS_POSIX_ACL EXT4_FS_SECURITY EXT4_USE_FOR_EXT2 FAIR_GROUP_SCHED
    INET_ESP IP6_NF_FILTER IP6_NF_MANGLE IP6_NF_NAT IP6_NF_RAW IP6_NF_TARGET_MASQUERADE IPC_NS IPVLAN IP_NF_FILTER
    IP_NF_MANGLE IP_NF_NAT IP_NF_RAW IP_NF_TARGET_MASQUERADE IP_NF_TARGET_REDIRECT IP_VS IP_VS_NFCT IP_VS_PROTO_TCP
    IP_VS_PROTO_UDP IP_VS_RR KEYS MACVLAN NAMESPACES NETFILTER_XT_MARK NETFILTER_XT_MATCH_ADDRTYPE NETFILTER_XT_MATCH_BPF
    NETFILTER_XT_MATCH_CONNTRACK NETFILTER_XT_MATCH_IPVS NET_CLS_CGROUP NET_NS NF_CONNTRACK_FTP NF_CONNTRACK_TFTP NF_NAT
    NF_NAT_FTP NF_NAT_TFTP OVERLAY_FS PID_NS POSIX_MQUEUE SECCOMP SECCOMP_FILTER SWAP USER_NS UTS_NS VETH VXLAN XFRM
    XFRM_ALGO XFRM_USER";
/// What kubeadm's system-validators require.
const KUBERNETES: &str = "CFS_BANDWIDTH CGROUPS CGROUP_CPUACCT CGROUP_DEVICE CGROUP_FREEZER CGROUP_PIDS CGROUP_SCHED
    CPUSETS EXT4_FS FAIR_GROUP_SCHED INET IPC_NS MEMCG NAMESPACES NETFILTER_XT_MATCH_COMMENT NETFILTER_XT_TARGET_REDIRECT
    NET_NS OVERLAY_FS PID_NS PROC_FS UTS_NS";
const DISTRIBUTIONS: &str = "CPU_MITIGATIONS MITIGATION_PAGE_TABLE_ISOLATION MITIGATION_RETPOLINE RANDOMIZE_BASE
    STACKPROTECTOR_STRONG SECURITY_LANDLOCK FANOTIFY SQUASHFS HUGETLBFS TRANSPARENT_HUGEPAGE";

const LINKS: &str = "set -e
ip link add one up type dummy
ip link add two link one type macvlan
ip link add three type vxlan id 7 dstport 4789
ip link add four type wireguard
ip link add five link one type vlan id 7
ip rule add fwmark 7 table 7
ip route add default dev one table 7
tc qdisc add dev one root netem delay 10ms loss 1%
ip route get 192.0.2.1 mark 7";

const VSOCK_LOOPBACK: &str = "python -c '
from socket import *
server = socket(AF_VSOCK)
server.bind((VMADDR_CID_ANY, 2000))
server.listen()
socket(AF_VSOCK).connect((1, 2000))
print(server.accept()[1][0])'";

const FIREWALL: &str = "set -e
$0 -A OUTPUT -p tcp --dport 1 -m owner --uid-owner 0 -m statistic --mode nth --every 1 --packet 0 -j REJECT --reject-with icmp-net-unreachable
$0 -t nat -A OUTPUT -p tcp --dport 2 -j REDIRECT --to-ports 1
(: </dev/tcp/127.0.0.1/2) 2>&1 || true
$0 -F
$0 -t nat -F";

/// Gives a static 32-bit program for this `e_machine`. For x86, whose number is 3, it exits with 42.
fn tiny_program(machine: u16) -> Vec<u8> {
    const BASE: u32 = 0x0804_8000;
    const HEADERS: u32 = 52 + 32;
    // mov eax, 1; mov ebx, 42; int 0x80
    let code = [0xb8, 1, 0, 0, 0, 0xbb, 42, 0, 0, 0, 0xcd, 0x80];
    let size = HEADERS + code.len() as u32;

    let mut program = b"\x7fELF\x01\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    program.extend([2, machine].map(u16::to_le_bytes).concat());
    program.extend([1, BASE + HEADERS, 52, 0, 0].map(u32::to_le_bytes).concat());
    program.extend([52, 32, 1, 0, 0, 0].map(u16::to_le_bytes).concat());
    program.extend([1, 0, BASE, BASE, size, size, 5, 4096].map(u32::to_le_bytes).concat());
    program.extend(code);
    program
}

#[test]
fn the_kernel_has_what_docker_kubernetes_and_distributions_ask_for() {
    let rig = Rig::start(&[]);
    let sandbox = rig.create();
    let config = sandbox.sh("zcat /proc/config.gz");
    let enabled: BTreeSet<_> =
        config.lines().filter_map(|line| line.strip_prefix("CONFIG_")?.strip_suffix("=y")).collect();
    let wanted = [DOCKER, KUBERNETES, DISTRIBUTIONS].into_iter().flat_map(str::split_whitespace);
    assert_eq!(wanted.filter(|option| !enabled.contains(option)).collect::<Vec<_>>(), [""; 0]);
    assert_eq!(sandbox.sh("cat /sys/fs/cgroup/cgroup.controllers"), "cpuset cpu io memory hugetlb pids");

    let is_emulated = rig.api().get("/readyz").expect(200)["accelerator"] == "tcg";
    assert_eq!(sandbox.succeeds("grep mitigations=off /proc/cmdline"), is_emulated);

    assert_eq!(sandbox.sh("ls /sys/class/net"), "eth0\nlo");
    assert_contains(&sandbox.sh(LINKS), "dev one table 7");
    // guest-init tells its own guest from the host by this address.
    assert_eq!(sandbox.sh(VSOCK_LOOPBACK), "1");
}

#[test]
#[ignore = "it needs iptables in the guest: run `./dev guest-tests`"]
fn both_kinds_of_iptables_reject_and_redirect() {
    let rig = Rig::start(&[]);
    let sandbox = rig.api().create(json!({"template": "docker"}));
    for iptables in ["iptables-nft", "iptables-legacy"] {
        let result = sandbox.exec(json!({"argv": ["bash", "-c", FIREWALL, iptables]}));
        assert_contains(&result.to_string(), "Network is unreachable");
    }
}

#[test]
fn a_32_bit_program_runs_and_one_that_cannot_is_refused_with_the_cause() {
    let rig = Rig::start(&[]);
    let sandbox = rig.create();
    let run = |content: Vec<u8>| {
        sandbox.put_file("path=/usr/local/bin/program&mode=755", content).expect(200);
        sandbox.post("/exec", json!({"argv": ["/usr/local/bin/program"]}))
    };
    assert_eq!(run(tiny_program(3)).expect(200)["exit_code"], 42);
    assert_eq!(run("exit 5".into()).expect(200)["exit_code"], 5);
    assert_contains(&run("#!/absent".into()).text, "interpreter or loader");
    run(tiny_program(40)).refused(400, "invalid_request", "another processor");
    sandbox.post("/exec", json!({"argv": ["program"]})).refused(400, "invalid_request", "another processor");
}
