//! Turns the keys that a VNC client names into those of a PC's keyboard.
//!
//! A client that knows QEMU's extension names the key itself, so any layout works. Others send an X11
//! keysym, which is the character that the key stands for. The guest is then taken to have a US layout.

use std::collections::BTreeSet;

use crate::legacy::Key;

const LEFT_SHIFT: Key = Key(0x2a);
const RIGHT_SHIFT: Key = Key(0x36);

/// The rows of a US keyboard: the first key's code, and the characters without and with Shift.
const ROWS: [(u8, &str, &str); 4] = [
    (0x02, "1234567890-=", "!@#$%^&*()_+"),
    (0x10, "qwertyuiop[]", "QWERTYUIOP{}"),
    (0x1e, "asdfghjkl;'`", "ASDFGHJKL:\"~"),
    (0x2b, "\\zxcvbnm,./", "|ZXCVBNM<>?"),
];

/// The key of a character, and whether it needs Shift.
fn character_key(keysym: u32) -> Option<(Key, bool)> {
    let character = char::from_u32(keysym)?;
    ROWS.iter().find_map(|(first, plain, shifted)| {
        let in_row = |row: &str| row.find(character).map(|at| Key(first + at as u8));
        (in_row(plain).map(|key| (key, false))).or(in_row(shifted).map(|key| (key, true)))
    })
}

/// The key of any other keysym. Caps Lock, Num Lock and AltGr have none: the client applies them
/// itself, and the guest would do so a second time.
fn other_key(keysym: u32) -> Option<Key> {
    Some(Key(match keysym {
        0x0020 => 0x39,                                    // Space
        0xff08 => 0x0e,                                    // Backspace
        0xff09 | 0xfe20 => 0x0f,                           // Tab
        0xff0d => 0x1c,                                    // Return
        0xff14 => 0x46,                                    // Scroll Lock
        0xff15 | 0xff61 => 0x54,                           // SysRq
        0xff1b => 0x01,                                    // Escape
        0xff50 | 0xff95 => 0xc7,                           // Home
        0xff51 | 0xff96 => 0xcb,                           // Left
        0xff52 | 0xff97 => 0xc8,                           // Up
        0xff53 | 0xff98 => 0xcd,                           // Right
        0xff54 | 0xff99 => 0xd0,                           // Down
        0xff55 | 0xff9a => 0xc9,                           // Page Up
        0xff56 | 0xff9b => 0xd1,                           // Page Down
        0xff57 | 0xff9c => 0xcf,                           // End
        0xff63 | 0xff9e => 0xd2,                           // Insert
        0xffff | 0xff9f => 0xd3,                           // Delete
        0xff67 => 0xdd,                                    // Menu
        0xff8d => 0x9c,                                    // Enter, on the keypad
        0xffbe..=0xffc7 => 0x3b + (keysym - 0xffbe) as u8, // F1 to F10
        0xffc8 => 0x57,                                    // F11
        0xffc9 => 0x58,                                    // F12
        0xffe1 => LEFT_SHIFT.0,
        0xffe2 => RIGHT_SHIFT.0,
        0xffe3 => 0x1d,          // Left Ctrl
        0xffe4 => 0x9d,          // Right Ctrl
        0xffe7 | 0xffe9 => 0x38, // Left Alt
        0xffe8 | 0xffea => 0xb8, // Right Alt
        0xffeb => 0xdb,          // Left Super
        0xffec => 0xdc,          // Right Super
        _ => return None,
    }))
}

/// The keys that are held down. Its methods give presses and releases for the guest.
#[derive(Default)]
pub(super) struct HeldKeys(BTreeSet<Key>);

impl HeldKeys {
    pub fn key(&mut self, key: Key, is_down: bool) -> (Key, bool) {
        match is_down {
            true => self.0.insert(key),
            false => self.0.remove(&key),
        };
        (key, is_down)
    }

    /// The client's layout may need Shift for other characters than the guest's does, and a script
    /// may send none at all. So Shift is put right for the moment in which the key goes down.
    pub fn keysym(&mut self, keysym: u32, is_down: bool) -> Vec<(Key, bool)> {
        // The keypad's digits and signs are their characters plus this.
        const KEYPAD: u32 = 0xff80;
        let keysym = match keysym {
            0xffaa..=0xffb9 => keysym - KEYPAD,
            _ => keysym,
        };
        let Some((key, needs_shift)) = character_key(keysym) else {
            return Vec::from_iter(other_key(keysym).map(|key| self.key(key, is_down)));
        };
        let mut shifts = vec![LEFT_SHIFT, RIGHT_SHIFT];
        shifts.retain(|shift| self.0.contains(shift));
        let wrong_shifts = match (is_down, needs_shift, shifts.is_empty()) {
            (true, true, true) => vec![LEFT_SHIFT],
            (true, false, false) => shifts,
            _ => Vec::new(),
        };
        let set_shifts = |is_down| wrong_shifts.iter().map(move |shift| (*shift, is_down));
        (set_shifts(needs_shift))
            .chain([self.key(key, is_down)])
            .chain(set_shifts(!needs_shift))
            .collect()
    }

    pub fn release_all(self) -> impl Iterator<Item = (Key, bool)> {
        self.0.into_iter().map(|key| (key, false))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_printable_character_has_a_key() {
        for character in '!'..='~' {
            assert!(character_key(character.into()).is_some(), "{character}");
        }
    }

    #[test]
    fn shift_is_what_the_character_needs_whatever_the_client_holds() {
        let (mut held, slash) = (HeldKeys::default(), Key(0x35));
        assert_eq!(
            held.keysym('?'.into(), true),
            [(LEFT_SHIFT, true), (slash, true), (LEFT_SHIFT, false)]
        );
        assert_eq!(held.keysym('?'.into(), false), [(slash, false)]);
        // A German keyboard has the slash on Shift-7.
        held.keysym(0xffe2, true);
        assert_eq!(
            held.keysym('/'.into(), true),
            [(RIGHT_SHIFT, false), (slash, true), (RIGHT_SHIFT, true)]
        );
        // AltGr, which it needs for the at sign, would be Alt to the guest.
        assert_eq!(held.keysym(0xfe03, true), []);
        assert_eq!(held.release_all().count(), 2);
    }
}
