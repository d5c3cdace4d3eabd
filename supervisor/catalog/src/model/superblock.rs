//! What a volume's ext4 superblock says of how its last writer left it.

/// Where the superblock is in a volume's file.
pub const OFFSET: u64 = 1024;

const MAGIC_AT: usize = 0x38;
const INCOMPATIBLE_FEATURES_AT: usize = 0x60;
const READ_ONLY_FEATURES_AT: usize = 0x64;
const LAST_ORPHAN_AT: usize = 0xe8;

/// The magic number, and the state after it when no error is recorded.
const CLEAN_EXT4: u32 = 0x0001_ef53;
const JOURNAL_NEEDS_REPLAY: u32 = 0x4;
const ORPHAN_FILE_IS_IN_USE: u32 = 0x1_0000;

/// The start of a superblock, as far as the fields that are read here.
pub struct Superblock(pub [u8; 256]);

impl Superblock {
    fn field(&self, at: usize) -> u32 {
        u32::from_le_bytes(std::array::from_fn(|index| self.0[at + index]))
    }

    /// Tells whether a mount has to write: to replay the journal, or to free files that were deleted while open.
    pub fn needs_recovery(&self) -> bool {
        let needs_replay = self.field(INCOMPATIBLE_FEATURES_AT) & JOURNAL_NEEDS_REPLAY != 0;
        let has_orphan_list = self.field(LAST_ORPHAN_AT) != 0;
        let has_orphan_file = self.field(READ_ONLY_FEATURES_AT) & ORPHAN_FILE_IS_IN_USE != 0;
        needs_replay || has_orphan_list || has_orphan_file
    }

    pub fn is_clean(&self) -> bool {
        self.field(MAGIC_AT) == CLEAN_EXT4 && !self.needs_recovery()
    }
}
