//! What the host and guest-init both know of a machine: its addresses, its ports and its drives.

use std::net::Ipv4Addr;

/// Every guest has the same addresses, baked into its snapshot; its network slot translates them.
pub const GUEST_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 77, 2);
/// The guest's router and resolver.
pub const GATEWAY_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 77, 1);
/// Where the supervisor serves a guest by HTTP, at the gateway.
pub const GATEWAY_PORT: u16 = 7879;
/// The hardware address of the gateway, which a snapshot may hold in its ARP cache.
pub const GATEWAY_MAC: [u8; 6] = [0x02, 0x6d, 0x66, 0, 0, 1];

/// guest-init is started with this variable where there is no virtio-serial, and then listens on vsock.
pub const CONTROL_VARIABLE: &str = "MAYFLY_VSOCK";
pub const CONTROL_PORT: u32 = 1;

/// A guest has a spare drive for each volume that it may have.
const VOLUME_DRIVES: usize = 8;
/// Firecracker cannot make a drive read-only at a restore, so its guests have this many read-only drives more.
pub const READER_DRIVES: usize = 4;

/// Gives the spare drive that has a volume, in a guest with read-only drives. `read_only` has an entry for each volume.
pub fn drive_among_readers(read_only: &[bool], volume: usize) -> usize {
    if !read_only[volume] {
        return volume;
    }
    let earlier_readers = read_only[..volume].iter().filter(|read_only| **read_only).count();
    VOLUME_DRIVES + earlier_readers
}
