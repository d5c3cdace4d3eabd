//! The GPT types of an appliance's partitions. Those of the root and its hashes are x86-64's.

pub const ESP: &str = "c12a7328-f81f-11d2-ba4b-00a0c93ec93b";
pub const ROOT: &str = "4f68bce3-e8cd-4db1-96e7-fbcaf984b709";
pub const VERITY: &str = "2c7357ed-ebd2-46d9-aec1-23d437ec2bf5";
/// Mayfly's own type.
pub const DATA: &str = "6d617966-6c79-4d61-9966-6c7964617461";
