//! The power button, and Ctrl-Alt-Del for kernels that have no virtual terminal to catch it.

use std::fs::{self, File};
use std::io::{self, Read};
use std::mem::offset_of;

use libc::input_event;
use protocol::command::ShutdownMode;

const EV_KEY: u16 = 1;
const KEY_LEFTCTRL: u16 = 29;
const KEY_LEFTALT: u16 = 56;
const KEY_DELETE: u16 = 111;
const KEY_POWER: u16 = 116;

pub fn watch() {
    for entry in fs::read_dir("/dev/input").into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with("event")
            && let Ok(device) = File::open(entry.path())
        {
            std::thread::spawn(|| read_keys(device));
        }
    }
}

fn read_keys(mut device: File) -> io::Result<()> {
    let (mut control, mut alt) = (false, false);
    let mut event = [0; size_of::<input_event>()];
    loop {
        device.read_exact(&mut event)?;
        let field = |offset: usize| u16::from_ne_bytes([event[offset], event[offset + 1]]);
        if field(offset_of!(input_event, type_)) != EV_KEY {
            continue;
        }
        let down = event[offset_of!(input_event, value)..]
            .iter()
            .any(|&byte| byte != 0);
        match field(offset_of!(input_event, code)) {
            KEY_LEFTCTRL => control = down,
            KEY_LEFTALT => alt = down,
            KEY_DELETE if down && control && alt => super::request(ShutdownMode::Reboot)?,
            KEY_POWER if down => super::request(ShutdownMode::Powerdown)?,
            _ => {}
        }
    }
}
