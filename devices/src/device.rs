//! What every device can do, whatever bus it is on.

use std::any::Any;
use std::io;

use crate::state::State;

/// The life cycle of a device.
///
/// A constructor is given the device's open files, and its saved state if it is being restored. The
/// device begins paused. Dropping it ends its threads, and frees its files and interrupt routes.
pub trait Device: Any + Send + Sync {
    /// Returns once the device has no I/O in flight and leaves guest memory alone. The vCPUs are
    /// stopped first, so nothing starts it again.
    fn pause(&self) {}

    /// Lets the device work, and raises again any interrupt that it still has cause for.
    fn resume(&self) {}

    /// Makes the guest's writes durable. The device is paused.
    fn flush(&self) -> io::Result<()> {
        Ok(())
    }

    /// Takes or gives up the locks on the paused device's files. It begins without them, and needs
    /// them to run. A migration builds a device while its twin on the source still has the files.
    fn set_locked(&self, _is_locked: bool) -> io::Result<()> {
        Ok(())
    }

    /// Whether the guest has switched the device off, so that it can be removed without asking.
    fn is_released(&self) -> bool {
        false
    }

    /// Adds the paused device's state under `id`, and any further components under `id/NAME`.
    ///
    /// It has no default, so that a device cannot be left out of a snapshot by mistake.
    fn save(&self, id: &str, state: &mut State) -> io::Result<()>;
}
