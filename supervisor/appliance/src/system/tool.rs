//! Runs the system's programs.

use std::ffi::OsStr;
use std::io::Write;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Gives the output. An error has the end of what the program complained of.
pub fn run(program: &str, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<String> {
    output(Command::new(program).args(arguments), "")
}

pub fn output(command: &mut Command, input: &str) -> Result<String> {
    let program = std::path::Path::new(command.get_program()).file_name().unwrap_or_default().display().to_string();
    command.env("SYSTEMD_LOG_TARGET", "console").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().with_context(|| format!("cannot run {program}"))?;
    let fed = child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes()));
    let output = child.wait_with_output()?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    let lines: Vec<_> = complaint.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    ensure!(
        output.status.success(),
        "{program} failed ({}): {}",
        output.status,
        lines[lines.len().saturating_sub(3)..].join("; ")
    );
    fed.transpose()?;
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

pub fn systemctl<const N: usize>(arguments: [&str; N]) -> Result<()> {
    run("systemctl", arguments)?;
    Ok(())
}

pub fn reboot() -> Result<()> {
    systemctl(["reboot", "--no-block"])
}
