//! The journal as lines of text. journalctl's own would leave out the supervisor's fields, such as the sandbox's id.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use mayfly_types::appliance::JournalFilter;
use serde_json::{Map, Value};

/// Fields that say where a line came from, and not what happened.
const PLUMBING: [&str; 7] = ["_", "CODE_", "MESSAGE", "PRIORITY", "SPAN_", "SYSLOG_", "TARGET"];

/// A field that is not printable comes as an array of bytes, and one that was given twice as an array of values.
fn text(value: &Value) -> String {
    let text = match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => {
            match items.iter().map(|item| item.as_u64()?.try_into().ok()).collect::<Option<Vec<u8>>>() {
                Some(bytes) => String::from_utf8_lossy(&bytes).into(),
                None => items.last().map(text).unwrap_or_default(),
            }
        }
        _ => String::new(),
    };
    text.replace(char::is_control, " ")
}

fn line(entry: &Map<String, Value>) -> String {
    let field = |name| entry.get(name).map(text).unwrap_or_default();
    let time =
        field("__REALTIME_TIMESTAMP").parse().ok().and_then(|micros| jiff::Timestamp::from_microsecond(micros).ok());
    let source = field("SYSLOG_IDENTIFIER");
    let is_detail = |name: &String| source == "mayflyd" && !PLUMBING.iter().any(|start| name.starts_with(start));
    let details = entry.iter().filter(|(name, _)| is_detail(name));
    let details: String = details.map(|(name, value)| format!(" {}={}", name.to_lowercase(), text(value))).collect();
    format!("{:.0} {source}: {}{details}", time.unwrap_or_default(), field("MESSAGE"))
}

pub fn copy(JournalFilter { unit, sandbox, lines, follow }: JournalFilter, mut out: impl Write) -> Result<()> {
    let mut command = Command::new("journalctl");
    command.args(["--merge", "--quiet", "--all", "--output=json"]).args(lines.map(|lines| format!("--lines={lines}")));
    command.args(unit.map(|unit| format!("--unit={unit}"))).args(follow.then_some("--follow"));
    command.args(sandbox.map(|id| format!("SANDBOX={id}")));
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().context("cannot run journalctl")?;
    let copied = BufReader::new(child.stdout.take().context("journalctl has no output")?)
        .lines()
        .try_for_each(|entry| anyhow::Ok(writeln!(out, "{}", line(&serde_json::from_str(&entry?)?))?));
    let status = child.wait()?;
    copied?;
    ensure!(status.success(), "journalctl failed ({status})");
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_line_has_the_supervisors_fields_and_no_control_character() {
        let entry = json!({
            "__REALTIME_TIMESTAMP": "1500000", "SYSLOG_IDENTIFIER": "mayflyd", "PRIORITY": "5", "_PID": "9",
            "MESSAGE": b"a\n\x1bb", "SANDBOX": ["x", "x"],
        });
        assert_eq!(line(entry.as_object().unwrap()), "1970-01-01T00:00:01Z mayflyd: a  b sandbox=x");
    }
}
