//! The three files that every guest boots from.

/// A digest or an image for each file that a guest boots from.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct BootFiles<T> {
    pub root: T,
    pub kernel: T,
    pub initramfs: T,
}

impl<T> BootFiles<T> {
    /// Gives the files in the order in which the ledger and the catalog store them.
    pub fn into_array(self) -> [T; 3] {
        [self.root, self.kernel, self.initramfs]
    }
}

impl<T> From<[T; 3]> for BootFiles<T> {
    fn from([root, kernel, initramfs]: [T; 3]) -> Self {
        Self { root, kernel, initramfs }
    }
}
