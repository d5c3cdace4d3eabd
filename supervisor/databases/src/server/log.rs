//! The end of what a database's servers have logged.

use std::collections::VecDeque;
use std::sync::Mutex;

use mayfly_util::lock;

const KEPT_BYTES: usize = 64 * 1024;

#[derive(Default)]
pub struct Log(Mutex<VecDeque<u8>>);

impl Log {
    pub fn add(&self, bytes: &[u8]) {
        let mut kept = lock(&self.0);
        kept.extend(bytes);
        let excess = kept.len().saturating_sub(KEPT_BYTES);
        kept.drain(..excess);
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(lock(&self.0).make_contiguous()).into()
    }
}
