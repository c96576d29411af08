//! The flags that say which VM a command is for.

use std::path::PathBuf;

use anyhow::Result;
use runner::registry::{self, Vm};

/// Which VM a command is for.
#[derive(clap::Args)]
pub struct Target {
    /// The VM's name, which can also be a plain argument; not needed when only one is running, as in a pod
    #[arg(long, short, env = "HUSK_NAME", value_parser = parse_name)]
    pub name: Option<String>,
    /// The API socket of a VMM that `husk run` did not start
    #[arg(long, value_name = "PATH", env = "HUSK_API_SOCK")]
    api_sock: Option<PathBuf>,
}

impl Target {
    /// Finds the VM, and waits a moment if it is not there yet.
    pub fn find(&self) -> Result<Vm> {
        self.find_by(registry::find_starting)
    }

    /// For a check, which must answer at once.
    pub fn find_now(&self) -> Result<Vm> {
        self.find_by(registry::find)
    }

    /// For a command that needs the guest, which may still be booting.
    pub fn find_set_up(&self) -> Result<Vm> {
        self.find().inspect(Vm::wait_until_set_up)
    }

    fn find_by(&self, find: fn(Option<&str>) -> Result<Vm>) -> Result<Vm> {
        match &self.api_sock {
            Some(socket) => Ok(Vm::at_socket(socket)),
            None => find(self.name.as_deref()),
        }
    }
}

/// Checks that `name` can be the name of a VM.
pub fn parse_name(name: &str) -> Result<String, String> {
    spec::validate_id(name)
        .map(|()| name.into())
        .map_err(|invalid| invalid.problem)
}
