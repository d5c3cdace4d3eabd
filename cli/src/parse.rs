//! Reads the command line.

use std::ffi::OsString;

use clap::error::ErrorKind;
use clap::{Command, CommandFactory, Parser};

use crate::command_line::{Cli, GROUPS};
use crate::ui::help;

pub fn parse(words: Vec<OsString>) -> Result<Cli, clap::Error> {
    let error = match Cli::try_parse_from(&words) {
        Ok(cli) => return Ok(cli),
        Err(error) => error,
    };
    if matches!(error.kind(), ErrorKind::DisplayHelp | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand) {
        // Laying the groups out takes time, so it is done only when help is to be shown.
        return Err(help::grouped(Cli::command(), &GROUPS).try_get_matches_from(words).err().unwrap_or(error));
    }
    let joined = with_switches_joined(words.clone());
    // Parsing reads the files that flags name, and a pipe would be empty the second time.
    if joined == words { Err(error) } else { Cli::try_parse_from(joined) }
}

/// Turns `--switch true` into `--switch=true`. Such a flag can also stand alone before an argument, so clap itself takes
/// its value only after `=`.
pub fn with_switches_joined(words: Vec<OsString>) -> Vec<OsString> {
    let switches = switches_of(&Cli::command());
    let mut joined: Vec<OsString> = Vec::new();
    for word in words {
        match joined.last_mut() {
            Some(last) if switches.contains(last) && (word == "true" || word == "false") => {
                last.push("=");
                last.push(word);
            }
            _ => joined.push(word),
        }
    }
    joined
}

/// Lists the flags of a command and its subcommands that may be given `true` or `false`.
fn switches_of(command: &Command) -> Vec<OsString> {
    let is_switch = |flag: &&clap::Arg| flag.is_require_equals_set() && !flag.get_possible_values().is_empty();
    let own =
        command.get_arguments().filter(is_switch).filter_map(|flag| Some(format!("--{}", flag.get_long()?).into()));
    own.chain(command.get_subcommands().flat_map(switches_of)).collect()
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::fd::AsRawFd;

    use super::*;

    fn parse_line(line: &str) -> Result<Cli, clap::Error> {
        parse(line.split(' ').map(Into::into).collect())
    }

    #[test]
    fn a_switch_takes_its_value_after_a_space_and_still_stands_alone() {
        for flags in
            ["--allow-push true shop", "shop --allow-push false", "--allow-push shop", "--allow-push=true shop"]
        {
            assert!(parse_line(&format!("mayfly repo set {flags}")).is_ok(), "{flags}");
        }
        assert!(parse_line("mayfly repo set shop --allow-push maybe").is_err());
    }

    #[test]
    fn a_malformed_env_file_is_refused_even_if_it_is_a_pipe() {
        let (reader, mut writer) = std::io::pipe().unwrap();
        writer.write_all(b"TOKEN='open\n").unwrap();
        drop(writer);
        let line = format!("mayfly create --env-file /dev/fd/{}", reader.as_raw_fd());
        let Err(error) = parse_line(&line) else { panic!("the file was taken for an empty one") };
        assert!(error.to_string().contains("the quote is never closed"), "{error}");
    }

    #[test]
    fn the_help_lists_each_command_once_under_a_heading() {
        for line in ["mayfly", "mayfly -h", "mayfly --help", "mayfly help"] {
            let Err(help) = parse_line(line) else { panic!("`{line}` shows no help") };
            let help = help.to_string();
            for group in &GROUPS {
                assert!(help.contains(&format!("\n\n{}:\n  ", group.heading)), "{help}");
            }
            for command in Cli::command().get_subcommands() {
                let rows = help.lines().filter(|row| row.starts_with(&format!("  {} ", command.get_name())));
                assert_eq!(rows.count(), usize::from(!command.is_hide_set()), "{command} in {help}");
            }
            assert!(help.contains("--url") && help.contains("--json"), "{help}");
        }
    }
}
