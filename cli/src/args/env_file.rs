//! Files of variables, as `--env-file` takes them.
//!
//! Nothing in a value is expanded, so a `$` in a password stays. No error quotes a value, since that may be a secret.

use std::io::Read;
use std::str::Lines;

use anyhow::{Context, Result, anyhow, bail, ensure};
use mayfly_types::limits;

/// The variables of one file, in its order.
#[derive(Clone)]
pub struct EnvFile(Vec<(String, String)>);

/// Lists the variables of `files`, and then `flags`. Of two with one name, the later is to count.
pub fn merged(files: Vec<EnvFile>, flags: Vec<(String, String)>) -> impl Iterator<Item = (String, String)> {
    files.into_iter().flat_map(|EnvFile(variables)| variables).chain(flags)
}

pub fn read(path: &str) -> Result<EnvFile> {
    let load = || {
        let mut bytes = Vec::new();
        std::fs::File::open(path)?.take(limits::DEFINITION_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() <= limits::DEFINITION_BYTES, "the file has more than {} bytes", limits::DEFINITION_BYTES);
        parse(&mayfly_devcontainer::text_of(&bytes)?)
    };
    // clap shows only the outermost of an error's causes.
    load().map(EnvFile).map_err(|error| anyhow!("{error:#}"))
}

fn parse(text: &str) -> Result<Vec<(String, String)>> {
    let mut variables: Vec<(String, String)> = Vec::new();
    let mut lines = text.lines();
    while let Some(line) = lines.next() {
        let line = line.trim_start();
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        // A shell script may export a variable after it has set it.
        let exported = after_export(line).map(|names| without_comment(names).trim());
        if exported.is_some_and(|exported| variables.iter().any(|(name, _)| name == exported)) {
            continue;
        }
        let rest = lines.clone();
        let place = || format!("line {}", text.lines().count() - rest.count());
        variables.push(parse_variable(line, &mut lines).with_context(place)?);
    }
    Ok(variables)
}

fn after_export(line: &str) -> Option<&str> {
    line.strip_prefix("export")?.strip_prefix([' ', '\t'])
}

/// A quoted value may go on in `more`.
fn parse_variable<'a>(line: &'a str, more: &mut Lines<'a>) -> Result<(String, String)> {
    let line = after_export(line).unwrap_or(line);
    let (name, value) = line.split_once('=').map_or((line, None), |(name, value)| (name, Some(value)));
    let name = name.trim();
    let is_plain = name.chars().all(|c| c.is_alphanumeric() || "_.-".contains(c));
    ensure!(is_plain && !name.is_empty(), "expected NAME=VALUE");

    let Some(value) = value else {
        let own = std::env::var(name).ok().context("expected NAME=VALUE, or the name of a variable that is set")?;
        return Ok((name.into(), own));
    };
    let start = value.trim_start();
    let value = match start.chars().next() {
        Some(quote @ ('"' | '\'')) => parse_quoted(&start[1..], quote, more)?,
        _ => without_comment(value).trim().into(),
    };
    Ok((name.into(), value))
}

/// A `#` begins a comment only after a space or a tab.
fn without_comment(text: &str) -> &str {
    let start = [" #", "\t#"].iter().filter_map(|mark| text.find(mark)).min();
    &text[..start.unwrap_or(text.len())]
}

/// Reads up to the closing quote. Only within double quotes does a backslash escape anything.
fn parse_quoted<'a>(first: &'a str, quote: char, more: &mut Lines<'a>) -> Result<String> {
    let mut value = String::new();
    for line in std::iter::once(first).chain(more) {
        let mut characters = line.chars();
        while let Some(character) = characters.next() {
            if character == quote {
                let rest = characters.as_str().trim();
                ensure!(rest.is_empty() || rest.starts_with('#'), "there is text after the closing quote");
                return Ok(value);
            }
            if character != '\\' || quote != '"' {
                value.push(character);
                continue;
            }
            match characters.next() {
                Some('n') => value.push('\n'),
                Some(escaped @ ('"' | '\\' | '$')) => value.push(escaped),
                other => value.extend(std::iter::once(character).chain(other)),
            }
        }
        value.push('\n');
    }
    bail!("the quote is never closed")
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = "# settings\nPLAIN=a b=c\n\n  export SPACED = x  # why\nEMPTY=\nCOLOUR=#fff\nPRICE=$5 ${HOME}\n\
                          SINGLE='é \\n # \"'\nDOUBLE=\"say \\\"hi\\\"\\nC:\\dir\" # why\nKEY=\"one\n# two\"\n";

    fn variables_of(bytes: &[u8]) -> Result<Vec<String>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        let EnvFile(variables) = read(file.path().to_str().unwrap())?;
        Ok(variables.iter().map(|(name, value)| format!("{name}={value}")).collect())
    }

    #[test]
    fn a_file_gives_the_same_however_it_was_saved() {
        let expected = [
            "PLAIN=a b=c",
            "SPACED=x",
            "EMPTY=",
            "COLOUR=#fff",
            "PRICE=$5 ${HOME}",
            "SINGLE=é \\n # \"",
            "DOUBLE=say \"hi\"\nC:\\dir",
            "KEY=one\n# two",
        ];
        let windows = format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n"));
        let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [SAMPLE.as_bytes(), SAMPLE.trim_end().as_bytes(), windows.as_bytes(), &utf16] {
            assert_eq!(variables_of(bytes).unwrap(), expected);
        }
    }

    #[test]
    fn a_name_alone_takes_this_environments_value() {
        assert_eq!(variables_of(b"PATH\n").unwrap(), [format!("PATH={}", std::env::var("PATH").unwrap())]);
    }

    #[test]
    fn an_export_of_what_the_file_has_set_keeps_that_value() {
        let text = b"PATH=/opt\nexport PATH\nexport\tOWN=1\nexport OWN # why\nexported=2\n";
        assert_eq!(variables_of(text).unwrap(), ["PATH=/opt", "OWN=1", "exported=2"]);
    }

    #[test]
    fn an_error_names_its_line_and_keeps_the_secret() {
        for (text, expected) in [
            ("A=1\nB='secret\nC=3\n", "line 2: the quote is never closed"),
            ("A='1\n2'\n\nB=\"secret\"x", "line 4: there is text after the closing quote"),
            ("TOKEN: secret", "line 1: expected NAME=VALUE"),
            ("=secret", "line 1: expected NAME=VALUE"),
            ("secret", "line 1: expected NAME=VALUE, or the name of a variable that is set"),
        ] {
            assert_eq!(variables_of(text.as_bytes()).unwrap_err().to_string(), expected);
        }
    }
}
