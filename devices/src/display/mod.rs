//! The screen: a display adapter, the picture that it shows, and a VNC server for that.

mod bochs;
mod frame;
mod keymap;
mod vnc;

pub use bochs::{BochsDisplay, DisplayInputs, DisplayState};
pub use frame::Frame;
pub use vnc::{InputDevices, VncServer, VncSession};
