//! A build's log while it runs: plain lines, with its secrets masked. The oldest go once it is full.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Instant;

use futures_util::Stream;
use mayfly_sandbox::Redactor;
use mayfly_types::limits;
use mayfly_util::lock;
use tokio::sync::watch;

#[derive(Default)]
struct Lines {
    kept: VecDeque<String>,
    bytes: usize,
    dropped: usize,
    has_ended: bool,
}

pub struct Log {
    lines: watch::Sender<Lines>,
    redactor: Mutex<Redactor>,
    began: Instant,
}

/// Gives a line as a terminal would last show it, with no control codes and nothing that a client takes for a line's
/// end.
fn plain(line: &str) -> String {
    let shown = line.trim_end().rsplit('\r').next().unwrap_or_default();
    let mut pieces = shown.split("\x1b[");
    let first = pieces.next().unwrap_or_default();
    let rest = pieces.map(|piece| piece.split_once(|c: char| c.is_ascii_alphabetic()).map_or("", |(_, text)| text));
    let is_unsafe = |c: char| (c.is_control() && c != '\t') || matches!(c, '\u{2028}' | '\u{2029}');
    [first].into_iter().chain(rest).collect::<String>().replace(is_unsafe, " ")
}

impl Log {
    pub fn new(secrets: &[String]) -> anyhow::Result<Self> {
        Ok(Self { lines: Default::default(), redactor: Redactor::new(secrets)?.into(), began: Instant::now() })
    }

    /// Text of several lines, fit to be shown and stored.
    pub fn clean(&self, text: &str) -> String {
        let mask = |text: &str| String::from_utf8_lossy(&lock(&self.redactor).push(text.bytes(), true)).into_owned();
        // Again afterwards, since a colour may have stood in the middle of one.
        mask(&mask(text).split('\n').map(plain).collect::<Vec<_>>().join("\n"))
    }

    pub fn say(&self, text: &str) {
        let seconds = self.began.elapsed().as_secs_f64();
        let text = self.clean(text);
        self.lines.send_modify(|lines| {
            for line in text.split('\n').map(|line| format!("[{seconds:6.1}] {line}")) {
                lines.bytes += line.len() + 1;
                lines.kept.push_back(line);
            }
            while lines.bytes > limits::BUILD_LOG_BYTES {
                lines.bytes -= lines.kept.pop_front().map_or(lines.bytes, |line| line.len() + 1);
                lines.dropped += 1;
            }
        });
    }

    pub fn end(&self) {
        self.lines.send_modify(|lines| lines.has_ended = true);
    }

    pub fn text(&self) -> String {
        let lines = self.lines.borrow();
        let gap = (lines.dropped > 0).then(|| gap(lines.dropped));
        gap.iter().chain(&lines.kept).flat_map(|line| [line.as_str(), "\n"]).collect()
    }

    /// Streams the log from its start until the build ends.
    pub fn follow(&self) -> impl Stream<Item = String> + use<> {
        let mut lines = self.lines.subscribe();
        let mut next = 0;
        async_stream::stream! {
            loop {
                let (fresh, has_ended) = {
                    let Lines { kept, dropped, has_ended, .. } = &*lines.borrow_and_update();
                    let missed = (*dropped > next).then(|| gap(dropped - next));
                    let unread = kept.iter().skip(next.saturating_sub(*dropped)).cloned();
                    next = dropped + kept.len();
                    (missed.into_iter().chain(unread).collect::<Vec<_>>(), *has_ended)
                };
                for line in fresh {
                    yield line;
                }
                if has_ended || lines.changed().await.is_err() {
                    break;
                }
            }
        }
    }
}

fn gap(count: usize) -> String {
    format!("({count} lines are not kept)")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_is_plain_masked_and_bounded() {
        let log = Log::new(&["hunter2".into()]).unwrap();
        assert_eq!(log.clean("10%\r\x1b[1;32mhun\x1b[0mter2\u{2028}\x07!\r\nnext"), "[secret]  !\nnext");
        (0..3000).for_each(|_| log.say(&"x".repeat(1000)));
        assert!(log.text().starts_with("(924 lines are not kept)\n"), "{:.40}", log.text());
    }
}
