//! `husk images`, which is another program, so that this one stays small.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use runner::locate;

/// The arguments of `husk images`, all of which are `husk-image`'s to read.
#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Options {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    words: Vec<OsString>,
}

/// Returns only if it fails.
pub fn run(options: Options) -> Result<()> {
    let program = locate::program("husk-image")?;
    Err(Command::new(program).args(options.words).exec()).context("cannot run husk-image")
}
