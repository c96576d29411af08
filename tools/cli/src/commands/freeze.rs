//! `husk freeze` and `husk thaw`

use std::time::Duration;

use anyhow::{Context, Result};
use protocol::api::FaultKind;
use runner::registry::Vm;
use runner::{freeze, units};

use crate::target::Target;

/// How long the agent has to say whether the guest is frozen.
const STATUS_TIMEOUT: Duration = Duration::from_secs(20);

/// The arguments of `husk freeze`.
#[derive(clap::Args)]
pub struct Freeze {
    #[command(flatten)]
    common: Thaw,
    /// Thaw the guest after this long, if `husk thaw` has not come
    #[arg(long, value_name = "DURATION", value_parser = units::duration, default_value = "5m")]
    thaw_after: Duration,
}

/// The arguments of `husk thaw`.
#[derive(clap::Args)]
pub struct Thaw {
    #[command(flatten)]
    target: Target,
    /// Succeed and do nothing if the VM is paused, or has no agent that can freeze it
    #[arg(long)]
    if_possible: bool,
}

impl Thaw {
    /// The VM, and whether it is frozen. `None` if it is to be left alone.
    fn find(&self) -> Result<Option<(Vm, bool)>> {
        let vm = self.target.find()?;
        let is_impossible = |error: &client::Error| {
            use FaultKind::{Disabled, Unreachable, Unsupported};
            matches!(
                error.agent_kind(),
                Some(Disabled | Unreachable | Unsupported)
            )
        };
        match freeze::is_frozen(&vm.api, STATUS_TIMEOUT) {
            Ok(is_frozen) => Ok(Some((vm, is_frozen))),
            Err(error) if self.if_possible && is_impossible(&error) => {
                log::info!("{} is left as it is: {error}", vm.name);
                Ok(None)
            }
            Err(error) => {
                Err(error).context(format!("cannot ask {} about its file systems", vm.name))
            }
        }
    }
}

pub fn freeze(Freeze { common, thaw_after }: &Freeze) -> Result<()> {
    match common.find()? {
        Some((vm, true)) => log::info!("{} is frozen already, and keeps its deadline", vm.name),
        Some((vm, false)) => {
            let count = freeze::freeze(&vm.api, *thaw_after)?;
            let time = humantime::format_duration(*thaw_after);
            log::info!(
                "{} has frozen {count} file systems, for at most {time}",
                vm.name
            );
        }
        None => {}
    }
    Ok(())
}

pub fn thaw(options: &Thaw) -> Result<()> {
    if let Some((vm, was_frozen)) = options.find()? {
        // An agent that has restarted no longer knows what it froze, so it is asked in any case.
        match freeze::thaw(&vm.api)? {
            0 if !was_frozen => {
                log::info!("{} was not frozen, or its deadline had passed", vm.name)
            }
            count => log::info!("{} has thawed {count} file systems", vm.name),
        }
    }
    Ok(())
}
