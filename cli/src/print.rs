//! Output: tables for people, JSON for scripts, and progress on standard error.

use std::fmt::Display;
use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use jiff::Timestamp;
use serde::Serialize;

/// Steps that are quicker than this show no progress.
const SLOW: Duration = Duration::from_millis(700);

#[derive(Clone, Copy)]
pub struct Printer {
    pub json: bool,
}

impl Printer {
    pub fn show<T: Serialize>(self, value: &T, for_people: impl FnOnce(&T) -> String) -> Result<()> {
        line(if self.json { serde_json::to_string_pretty(value)? } else { for_people(value) })
    }
}

/// Unlike `println!`, this does not panic when the reader has gone.
pub fn line(text: impl Display) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

/// Text from a user or a guest, with nothing in it that a terminal would obey.
pub fn plain(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() }).collect()
}

pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let header = header.iter().any(|name| !name.is_empty()).then(|| header.map(str::to_owned));
    let rows: Vec<_> = header.into_iter().chain(rows).map(|row| row.map(|cell| plain(&cell))).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let padded: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        padded.trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

pub fn time(at: Timestamp) -> String {
    format!("{at:.0}")
}

pub fn pairs<'a>(pairs: impl IntoIterator<Item = (&'a String, &'a String)>) -> String {
    pairs.into_iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
}

/// Shows a spinner on a terminal, if `work` is slow.
pub async fn patiently<T>(message: &'static str, work: impl Future<Output = T>) -> T {
    let mut work = std::pin::pin!(work);
    if let Ok(value) = tokio::time::timeout(SLOW, &mut work).await {
        return value;
    }
    let spinner = progress(ProgressBar::new_spinner(), "{spinner} {msg} ({elapsed})").with_message(message);
    spinner.enable_steady_tick(Duration::from_millis(100));
    work.await
}

/// Shows bytes moved, on a terminal. It clears itself when dropped.
pub fn transfer(size: Option<u64>) -> ProgressBar {
    match size {
        Some(size) => progress(ProgressBar::new(size), "{wide_bar} {bytes}/{total_bytes} ({bytes_per_sec})"),
        None => progress(ProgressBar::new_spinner(), "{spinner} {bytes} ({bytes_per_sec})"),
    }
}

fn progress(bar: ProgressBar, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_spinner());
    bar.with_style(style).with_finish(indicatif::ProgressFinish::AndClear)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_cell_cannot_drive_the_terminal_or_break_its_row() {
        let table = super::table(["A", "B"], [["é\u{1b}[2J".into(), "x\ny".into()]]);
        assert_eq!(table, "A           B\né\\u{1b}[2J  x\\ny");
    }
}
