//! The commands, flags and arguments of `mayfly` and `mayflyd`.

use std::collections::BTreeMap;
use std::path::Path;

use mayfly_qemu_tests::program;

use crate::interfaces::help::{Help, Parameter};
use crate::release::Release;

const FILE: &str = "commands.json";
/// Where the search for commands starts. The help does not list the last, but users' SSH configurations name it.
const ROOTS: [&str; 3] = ["mayfly", "mayflyd", "mayfly ssh-proxy"];

/// Each command's help, by its whole name, such as `mayfly volume create`.
type Commands = BTreeMap<String, Help>;

pub fn record(release: &Release, programs: &Path) {
    let mut commands = Commands::new();
    let mut pending = ROOTS.map(str::to_owned).to_vec();
    while let Some(name) = pending.pop() {
        let words: Vec<_> = name.split(' ').collect();
        let help = Help::ask(&programs.join(words[0]), &words[1..]).unwrap();
        pending.extend(help.subcommands.iter().map(|subcommand| format!("{name} {subcommand}")));
        commands.insert(name, help);
    }

    // All commands take the program's own flags, so those are recorded once.
    let global_flags = commands["mayfly"].flags.clone();
    for (_, help) in commands.iter_mut().filter(|(name, _)| name.starts_with("mayfly ")) {
        help.flags.retain(|name, flag| global_flags.get(name) != Some(flag));
    }
    release.write_json(FILE, &commands, 1);
}

/// Names each way in which `new` would refuse, or understand differently, a command line that `old` took.
fn breaks(old: &Help, new: &Help) -> Vec<String> {
    let mut breaks = Vec::new();
    for (name, flag) in &old.flags {
        for name in [name].into_iter().chain(&flag.other_names) {
            breaks.extend(parameter_breaks(name, flag, new.flag(name)));
        }
    }
    for (name, flag) in new.flags.iter().filter(|(_, flag)| flag.required) {
        if [name].into_iter().chain(&flag.other_names).all(|name| old.flag(name).is_none()) {
            breaks.push(format!("{name} is new, and required"));
        }
    }

    for (index, argument) in old.arguments.iter().enumerate() {
        breaks.extend(parameter_breaks(&format!("argument {}", index + 1), argument, new.arguments.get(index)));
    }
    if new.arguments.iter().skip(old.arguments.len()).any(|argument| argument.required) {
        breaks.push("an argument is new, and required".into());
    }
    breaks
}

fn parameter_breaks(name: &str, old: &Parameter, new: Option<&Parameter>) -> Vec<String> {
    let Some(new) = new else { return vec![format!("{name} is gone")] };

    let keeps_choices = !old.choices.is_empty() && old.choices.iter().all(|choice| new.choices.contains(choice));
    let checks = [
        (new.required && !old.required, "is now required"),
        (old.stands_alone && !new.stands_alone, "now needs a value"),
        (old.takes_value && !new.takes_value, "no longer takes a value"),
        (old.takes_many && !new.takes_many, "no longer takes several values"),
        (!new.choices.is_empty() && !keeps_choices, "has fewer choices"),
        (old.default.is_some() && old.default != new.default, "has another default"),
        (old.variable.is_some() && old.variable != new.variable, "has lost its variable"),
    ];
    checks.iter().filter(|(is_broken, _)| *is_broken).map(|(_, change)| format!("{name} {change}")).collect()
}

#[test]
fn the_programs_keep_every_released_command_and_flag() {
    for release in Release::all() {
        let commands: Commands = release.read_json(FILE);
        let mut global_flags = commands["mayfly"].flags.clone();
        global_flags.remove("--version");

        let mut found = Vec::new();
        for (name, mut old) in commands {
            let words: Vec<_> = name.split(' ').collect();
            if words[0] == "mayfly" {
                old.flags = global_flags.clone().into_iter().chain(old.flags).collect();
            }
            match Help::ask(&program(words[0]), &words[1..]) {
                Some(new) => found.extend(breaks(&old, &new).iter().map(|change| format!("`{name}`: {change}"))),
                None => found.push(format!("`{name}` is gone")),
            }
        }
        release.assert_unbroken("commands", &found);
    }
}

#[cfg(test)]
mod tests {
    use super::{Help, breaks};

    const RELEASED: &str = "\
Run a command

Usage: mayfly run [OPTIONS] --name <NAME> <COMMAND>... [DIR]

Commands:
  ls    List them [aliases: list]
  help  Print this message

Arguments:
  <COMMAND>...  A program
  [DIR]         Where to run it

Options:
      --name <NAME>         Its name
      --memory-mb <MIB>     Its memory [default: 512] [aliases: --memory]
  -t, --tty                 Use a terminal
      --pool <POOL>         What is made ahead [possible values: off, warm]
      --url <URL>           The supervisor [env: MAYFLY_URL=] [default: the last one]
  -h, --help                Print help
";

    fn breaks_with(from: &str, to: &str) -> Vec<String> {
        assert!(RELEASED.contains(from), "{from}");
        breaks(&Help::parse(RELEASED), &Help::parse(&RELEASED.replace(from, to)))
    }

    #[test]
    fn subcommands_are_found_with_their_aliases() {
        assert_eq!(Help::parse(RELEASED).subcommands, ["ls", "list"]);
    }

    #[test]
    fn additions_and_new_wording_pass() {
        for (from, to) in [
            ("  -h, --help ", "      --cpu <COUNT>  Processors\n  -h, --help "),
            ("off, warm", "off, started, warm"),
            ("--name <NAME> <COMMAND>", "<COMMAND>"),
            ("--tty                 Use a terminal", "--terminal  Use a terminal [aliases: --tty]"),
            ("--tty ", "--tty[=<WHEN>] "),
            ("<MIB>", "<SIZE>"),
            ("the last one", "that of the last login"),
        ] {
            assert_eq!(breaks_with(from, to), [""; 0], "{to}");
        }
    }

    #[test]
    fn whatever_would_fail_an_old_command_line_is_caught() {
        for (from, to, expected) in [
            ("--pool <POOL>", "--spares <POOL>", "--pool is gone"),
            ("-t, --tty", "    --tty", "-t is gone"),
            (" [aliases: --memory]", "", "--memory is gone"),
            ("[OPTIONS]", "[OPTIONS] --pool <POOL>", "--pool is now required"),
            ("--tty ", "--tty <WHEN> ", "--tty now needs a value"),
            ("--url <URL>", "--url", "--url no longer takes a value"),
            ("off, warm", "warm", "--pool has fewer choices"),
            ("512", "1024", "--memory-mb has another default"),
            ("MAYFLY_URL", "MAYFLY_HOST", "--url has lost its variable"),
            ("[DIR]", "<DIR>", "argument 2 is now required"),
            ("<COMMAND>...", "<COMMAND>", "argument 1 no longer takes several values"),
            ("run it\n", "run it\n  <USER>  Who runs it\n", "an argument is new, and required"),
        ] {
            assert_eq!(breaks_with(from, to).first().map(String::as_str), Some(expected));
        }
        assert_eq!(breaks_with("--name", "--title"), ["--name is gone", "--title is new, and required"]);
    }
}
