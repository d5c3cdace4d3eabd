//! A multipart body, part by part, of which little is held at a time.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, Stream, StreamExt, TryStreamExt, stream};
use mayfly_types::{Error, Result, limits};

const MAX_HELD_BYTES: usize = 16 << 20;

fn malformed(error: multer::Error) -> Error {
    match error {
        multer::Error::StreamReadFailed(cause) => cause.downcast().map_or_else(Error::invalid, |error| *error),
        error => Error::invalid(format!("the form: {:.300}", error.to_string())),
    }
}

pub struct Parts {
    parser: multer::Multipart<'static>,
    /// The parser holds all that has come since it last gave something, such as headers that never end.
    held: Arc<AtomicUsize>,
}

pub struct Part {
    pub name: String,
    pub file_name: Option<String>,
    /// This must be dropped before the next part is asked for.
    pub content: BoxStream<'static, Result<Bytes>>,
}

impl Parts {
    /// `None` unless this is the content type of a multipart form.
    pub fn boundary(content_type: &str) -> Option<String> {
        multer::parse_boundary(content_type).ok()
    }

    pub fn new(pieces: impl Stream<Item = Result<Bytes>> + Send + 'static, boundary: String) -> Self {
        let held = Arc::new(AtomicUsize::new(0));
        let counter = held.clone();
        let pieces = pieces.and_then(move |piece| {
            let total = counter.fetch_add(piece.len(), Ordering::Relaxed) + piece.len();
            // It takes all that is ready, so it is made to stop and give between pieces.
            tokio::task::yield_now()
                .map(move |()| limits::at_most("a part's head", total, MAX_HELD_BYTES, "bytes").map(|()| piece))
        });
        // It takes a body for incomplete if it meets the end before it has looked at the first piece.
        let pieces = pieces.chain(tokio::task::yield_now().map(|()| stream::empty()).flatten_stream());
        Self { parser: multer::Multipart::new(pieces, boundary), held }
    }

    pub async fn next(&mut self) -> Result<Option<Part>> {
        let Some(part) = self.parser.next_field().await.map_err(malformed)? else { return Ok(None) };
        let held = self.held.clone();
        held.store(0, Ordering::Relaxed);
        let name = part.name().unwrap_or_default().to_owned();
        let file_name = part.file_name().map(Into::into);
        let content = part.map_err(malformed).inspect_ok(move |_| held.store(0, Ordering::Relaxed)).boxed();
        Ok(Some(Part { name, file_name, content }))
    }
}
