//! Finds Husk's other programs, the firmware, and a kernel's modules.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use memchr::memmem;

const FIRMWARE: [&str; 5] = [
    // Beside the programs, in Husk's own package.
    "../share/husk/bios-256k.bin",
    "/usr/share/seabios/bios-256k.bin",
    "/usr/share/seabios/bios.bin",
    "/usr/share/qemu/bios-256k.bin",
    "/usr/local/share/qemu/bios-256k.bin",
];

fn own_folder() -> PathBuf {
    std::env::current_exe()
        .unwrap_or_default()
        .with_file_name("")
}

/// Looks beside `husk` first, so that the programs of one build stay together.
pub fn program(name: &str) -> Result<PathBuf> {
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let folders = [own_folder()]
        .into_iter()
        .chain(std::env::split_paths(&search_path));
    let mut candidates = folders
        .filter(|folder| folder.is_absolute())
        .map(|folder| folder.join(name));
    candidates.find(|path| path.is_file()).with_context(|| {
        format!(
            "cannot find {name} in {} or on PATH; install it with husk",
            own_folder().display()
        )
    })
}

pub fn firmware() -> Result<PathBuf> {
    let found = FIRMWARE
        .iter()
        .map(|path| own_folder().join(path))
        .find(|path| path.is_file());
    found.context("booting a disk needs SeaBIOS: install the package seabios, or give --firmware")
}

/// The folder that holds `modules.dep`, or `None` if this kernel has none that can be found.
pub fn modules(kernel: &Path, given: Option<&Path>) -> Result<Option<PathBuf>> {
    let is_folder_of_modules = |folder: &Path| folder.join("modules.dep").is_file();
    if let Some(folder) = given.filter(|folder| is_folder_of_modules(folder)) {
        return Ok(Some(folder.into()));
    }
    // An unpacked package has them near the kernel.
    let real_path = fs::canonicalize(kernel).unwrap_or_default();
    let usual = [
        "/lib/modules",
        "lib/modules",
        "../lib/modules",
        "../usr/lib/modules",
    ]
    .map(|place| real_path.with_file_name("").join(place));
    let mut parents = given.map_or(usual.into(), |folder| vec![folder.into()]);
    parents.retain(|parent| parent.is_dir());
    let release = if parents.is_empty() {
        None
    } else {
        release(File::open(kernel)?)?
    };
    let mut folders = parents
        .iter()
        .filter_map(|parent| Some(parent.join(release.as_ref()?)));
    let found = folders.find(|folder| is_folder_of_modules(folder));
    if let Some(given) = given {
        ensure!(
            found.is_some(),
            "--modules: {} has no modules.dep; `depmod` makes one",
            given.display()
        );
    }
    Ok(found)
}

/// What `uname -r` will say.
fn release(mut kernel: impl Read) -> io::Result<Option<String>> {
    const BANNER: &[u8] = b"Linux version ";
    const PIECE: u64 = 256 << 10;
    const OVERLAP: usize = 128;
    let mut window = Vec::new();
    kernel.by_ref().take(PIECE).read_to_end(&mut window)?;
    if let Some([b'H', b'd', b'r', b'S', .., low, high]) = window.get(0x202..0x210) {
        let start = 0x200 + usize::from(u16::from_le_bytes([*low, *high]));
        return Ok(window.get(start..).and_then(first_word));
    }
    loop {
        let found = memmem::find_iter(&window, BANNER)
            .find_map(|at| first_word(&window[at + BANNER.len()..]));
        window.drain(..window.len().saturating_sub(OVERLAP));
        if found.is_some() || kernel.by_ref().take(PIECE).read_to_end(&mut window)? == 0 {
            return Ok(found);
        }
    }
}

fn first_word(text: &[u8]) -> Option<String> {
    let word = str::from_utf8(&text[..text.iter().position(|&byte| byte == b' ')?]).ok()?;
    (word.starts_with(|c: char| c.is_ascii_digit()) && !word.contains('/')).then(|| word.into())
}

#[test]
fn the_release_is_found_in_both_kinds_of_kernel() {
    let mut bzimage = vec![0; 0x400];
    bzimage[0x202..0x206].copy_from_slice(b"HdrS");
    bzimage[0x20f] = 1;
    bzimage[0x300..0x30e].copy_from_slice(b"6.1.0-9 (root)");
    assert_eq!(release(&bzimage[..]).unwrap().as_deref(), Some("6.1.0-9"));
    // The banner lies across two pieces, after a format string that starts alike.
    let elf = [
        b"Linux version %s ",
        &[0; (256 << 10) - 34][..],
        b"Linux version 6.12.4+ (root)",
    ]
    .concat();
    assert_eq!(release(&elf[..]).unwrap().as_deref(), Some("6.12.4+"));
    assert_eq!(release(&b"no kernel"[..]).unwrap(), None);
}
