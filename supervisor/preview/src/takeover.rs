//! Hands a client's connection over to a stream of bytes, once the response that agrees to it has been sent.

use std::sync::{Arc, Mutex};

use mayfly_util::lock;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};
use tokio::sync::watch;

/// A client that has ended its side may have gone. Only a write would tell, so a server's silence is bounded then.
const HALF_OPEN_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(120);

trait Far: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Far for T {}

/// The server gives each request its connection's.
#[derive(Clone, Default)]
pub struct Takeover(Arc<Mutex<Option<Box<dyn Far>>>>);

impl Takeover {
    /// Joins the client's connection to `far`, once its request has been answered with 101.
    pub fn join(&self, far: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) {
        *lock(&self.0) = Some(Box::new(far));
    }

    /// For a connection on which HTTP is over. `early` is what had been read past the request. Tells whether anything
    /// took it over.
    pub async fn run(&self, client: &mut (impl AsyncRead + AsyncWrite + Unpin), early: &[u8]) -> std::io::Result<bool> {
        let Some(mut far) = lock(&self.0).take() else { return Ok(false) };
        far.write_all(early).await?;
        let (mut from_client, mut to_client) = split(client);
        let (mut from_far, mut to_far) = split(far);
        let (has_left, leaving) = watch::channel(false);
        let inward = async {
            tokio::io::copy(&mut from_client, &mut to_far).await?;
            has_left.send_replace(true);
            to_far.shutdown().await
        };
        let outward = async {
            let mut buffer = vec![0; 32 * 1024];
            let mut leaving = leaving;
            loop {
                let silence = async {
                    if leaving.wait_for(|has_left| *has_left).await.is_ok() {
                        tokio::time::sleep(HALF_OPEN_TIMEOUT).await;
                    }
                };
                let length = tokio::select! {
                    read = from_far.read(&mut buffer) => read?,
                    () = silence => return Err(std::io::ErrorKind::TimedOut.into()),
                };
                if length == 0 {
                    return to_client.shutdown().await;
                }
                to_client.write_all(&buffer[..length]).await?;
                to_client.flush().await?;
            }
        };
        tokio::try_join!(inward, outward).map(|_| true)
    }
}
