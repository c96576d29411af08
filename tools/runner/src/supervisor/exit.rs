//! Turns the way that a VM and its command ended into one message and one exit status.

use std::process::ExitStatus;

use anyhow::{Result, anyhow};
use spec::ExitReason;

use super::{CONSOLE_EXCERPT_LINES, CommandState, Supervisor};

/// The exit status after `--timeout`, which is that of the `timeout` program.
pub const TIMEOUT_STATUS: u8 = 124;

impl Supervisor {
    /// Logs how the VM ended, and gives the exit status of `husk run`. `status` is the VMM's.
    pub fn exit_status(mut self, status: Option<ExitStatus>) -> Result<u8> {
        if self.is_out_of_time {
            log::error!("{} was stopped at the end of its --timeout", self.vm.name);
            return Ok(TIMEOUT_STATUS);
        }
        let unknown_cause = || {
            let how = status
                .map(|status| format!(" ({status})"))
                .unwrap_or_default();
            (ExitReason::Failure, format!("has ended: its VMM died{how}"))
        };
        let (mut reason, mut description) = self.exit_cause.take().unwrap_or_else(unknown_cause);
        if reason == ExitReason::Reset
            && self.settings.resets_on_panic
            && self.serial.boot_ended_in_panic()
        {
            reason = ExitReason::Panic;
        }
        if reason == ExitReason::Panic {
            description = "has ended: the guest's kernel panicked".into();
        }
        let name = &self.vm.name;
        let console = if self.has_command {
            self.serial.last_lines(CONSOLE_EXCERPT_LINES)
        } else {
            String::new()
        };
        match (
            std::mem::replace(&mut self.command, CommandState::None),
            reason.status(),
        ) {
            (CommandState::Ended(Ok(exit)), status) => {
                if status != 0 && self.has_persistent_disks() {
                    log::error!(
                        "the command has ended, but its disks may not be clean: {name} {description}"
                    );
                }
                Ok(exit.shell_status())
            }
            (CommandState::Ended(Err(error)), 0) => Err(error),
            (_, 0) if reason == ExitReason::Migrated => {
                self.notify(format_args!("{name}: {description}"));
                Ok(0)
            }
            (CommandState::None, 0) => {
                self.notify(format_args!("{name} has shut down"));
                Ok(0)
            }
            (_, 0) if self.is_stopping() => {
                Err(anyhow!("{name} was shut down before the command could run"))
            }
            (_, 0) => Err(anyhow!(
                "the guest stopped before the command could run{console}"
            )),
            (_, status) => {
                let console = if reason == ExitReason::ForcedStop {
                    ""
                } else {
                    &console
                };
                log::error!("{name} {description}{console}");
                Ok(status)
            }
        }
    }
}
