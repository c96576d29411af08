//! The chip, driven as OVMF drives it.

use std::fs;

use tempfile::NamedTempFile;

use super::*;
use crate::event::IgnoreEvents;

const VARIABLES: [u8; 8192] = [0x5a; 8192];
const READ_ARRAY: u8 = 0xff;

fn open(path: &NamedTempFile) -> io::Result<(VariableFile, Vec<u8>)> {
    VariableFile::open("vars", path.reopen()?, &VARIABLES, false)
}

fn flash(path: &NamedTempFile) -> Flash {
    let (file, contents) = open(path).unwrap();
    let ram = crate::test_ram(0x3000);
    ram.write_slice(&contents, GuestAddress(0)).unwrap();
    let inputs = FlashInputs {
        ram,
        addresses: 0..0x3000,
        set_visible: Box::new(|_| ()),
        events: Arc::new(IgnoreEvents),
    };
    let flash = Flash::new(inputs, FlashState::new(0x2000)).unwrap();
    flash.keep_in(file);
    flash
}

fn send(flash: &Flash, offset: u64, commands: &[u8]) {
    for command in commands {
        flash.write(offset, &[*command]);
    }
}

#[test]
fn each_write_is_in_the_file_when_it_ends_and_the_code_cannot_be_changed() {
    let path = NamedTempFile::new().unwrap();
    let (flash, mut expected) = (flash(&path), VARIABLES);
    send(&flash, 0x1005, &[ERASE, CONFIRM_ERASE]);
    expected[0x1000..].fill(0xff);
    assert_eq!(fs::read(&path).unwrap(), expected);
    // The value is a command too, which must not confuse the chip.
    send(&flash, 0x1fff, &[PROGRAM, ERASE, READ_ARRAY]);
    expected[0x1fff] = ERASE;
    assert_eq!(fs::read(&path).unwrap(), expected);

    send(&flash, 0x2000, &[CLEAR_STATUS, PROGRAM, 1, READ_STATUS]);
    let mut status = [0];
    flash.read(0, &mut status);
    assert_eq!(status, [STATUS_PROGRAM_FAILED]);
    assert_eq!(flash.contents(0x2000..0x2001).unwrap(), [0]);
}

#[test]
fn a_file_that_a_crash_left_half_made_is_made_again_and_any_other_is_left_alone() {
    let path = NamedTempFile::new().unwrap();
    fs::write(&path, [[0; 512], [0x5a; 512]].concat()).unwrap();
    assert_eq!(open(&path).unwrap().1, VARIABLES);
    assert_eq!(fs::read(&path).unwrap(), VARIABLES);

    fs::write(&path, "my notes").unwrap();
    let refusal = open(&path).err().unwrap().to_string();
    assert!(refusal.contains("it has 8 bytes"), "{refusal}");
    assert_eq!(fs::read(&path).unwrap(), b"my notes");
}
