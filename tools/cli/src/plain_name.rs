//! Lets every command take the VM's name as a plain argument, as in `husk stop web`.
//!
//! Several commands have plain arguments of their own, which clap cannot put after an optional one.
//! So a command line that is wrong as it stands is tried again with a word as the value of `--name`.

use std::ffi::OsString;

use clap::Parser;
use clap::error::ErrorKind;
use runner::registry;

use crate::target::parse_name;

/// Parses `words`, which start with the program's name and the subcommand.
pub fn parse<C: Parser>(words: &[OsString]) -> Result<C, clap::Error> {
    let subcommand = words.get(1).and_then(|word| word.to_str());
    let with_name_at = |index: usize| {
        let mut words = words.to_vec();
        let name = parse_name(words.remove(index).to_str()?).ok()?;
        words.insert(2, format!("--name={name}").into());
        (!name.starts_with('-')).then(|| C::try_parse_from(words))
    };
    let separator = words.iter().position(|word| word == "--");
    let candidates = 2..separator.unwrap_or(words.len());
    match (subcommand, separator) {
        // Here the first plain word could as well start the command, as in `exec git log -- file`.
        (Some("exec"), Some(separator)) => {
            let is_alone = |&index: &usize| {
                // Without the word, nothing before `--` may be taken for the command.
                let rest = [&words[..index], &words[index + 1..separator]].concat();
                let error = C::try_parse_from(rest).err().map(|error| error.kind());
                error == Some(ErrorKind::MissingRequiredArgument)
            };
            let names = candidates.filter(is_alone);
            let mut names = names.filter(|&index| is_meant_as_name(words, index));
            (names.find_map(with_name_at)).unwrap_or_else(|| C::try_parse_from(words))
        }
        (Some("run" | "cp"), _) => C::try_parse_from(words),
        _ => match C::try_parse_from(words) {
            Err(error) if error.use_stderr() => {
                let mut attempts = candidates.filter_map(with_name_at);
                match attempts.next() {
                    // With the name in its place, the error is about the real mistake.
                    Some(Err(real)) => attempts.find(Result::is_ok).unwrap_or_else(|| {
                        let is_about_name = error.kind() == ErrorKind::UnknownArgument
                            && real.kind() == ErrorKind::ValueValidation;
                        Err(if is_about_name { real } else { error })
                    }),
                    first => first.unwrap_or(Err(error)),
                }
            }
            parsed => parsed,
        },
    }
}

/// `husk exec ls -- -file` has always run `ls` in the VM that it finds by itself, and still does.
fn is_meant_as_name(words: &[OsString], index: usize) -> bool {
    let running = registry::list().unwrap_or_default();
    let is_chosen = ["HUSK_NAME", "HUSK_API_SOCK"].map(std::env::var_os) != [None, None]
        || (words.iter()).any(|word| word.to_string_lossy().starts_with("--api-sock"));
    running.iter().any(|vm| words[index] == *vm.name) || running.len() != 1 && !is_chosen
}
