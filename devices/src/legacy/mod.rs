//! The devices of a PC that sit at fixed I/O ports.

mod firmware_log;
mod fw_cfg;
mod i8042;
mod pvpanic;
mod rtc;
mod scancode;
mod serial;
mod terminal;

pub use firmware_log::FirmwareLog;
pub use fw_cfg::{FileItem, FwCfg, FwCfgDma, FwCfgState};
pub use i8042::{I8042, I8042State};
pub use pvpanic::PvPanic;
pub use rtc::{Rtc, RtcState};
pub use scancode::Key;
pub use serial::{Serial, SerialState};
pub use terminal::Terminal;
