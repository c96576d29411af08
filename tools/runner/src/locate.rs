//! Finds Husk's other programs and those that it runs, SeaBIOS, and a kernel and its modules.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use memchr::memmem;

use crate::cache::Cache;

/// Where the files of SeaBIOS may be. The first is beside the programs, in Husk's own package.
const SEABIOS_FOLDERS: [&str; 5] = [
    "../share/husk",
    "/usr/share/seabios",
    "/usr/share/seavgabios",
    "/usr/share/qemu",
    "/usr/local/share/qemu",
];

pub(crate) fn own_folder() -> PathBuf {
    std::env::current_exe()
        .unwrap_or_default()
        .with_file_name("")
}

/// Finds one of Husk's programs. It looks beside `husk` first, so that the programs of one build
/// stay together.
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

/// Every copy of a program that is not Husk's own, with the one in Husk's package first.
pub fn helpers(name: &str) -> Vec<PathBuf> {
    let packaged = own_folder().join("../libexec/husk").join(name);
    // Distributions keep a program that is not meant to be typed out of the `PATH`.
    let installed = ["/usr/libexec", "/usr/lib"].map(|folder| Path::new(folder).join(name));
    let places = [packaged].into_iter().chain(program(name)).chain(installed);
    places.filter(|path| path.is_file()).collect()
}

/// Finds the kernel for a root that is given without one: that of Husk's package, or the host's.
pub fn default_kernel() -> Result<PathBuf> {
    let host = rustix::system::uname();
    let release = host.release().to_string_lossy();
    let places = [
        own_folder().join("../share/husk/vmlinux"),
        format!("/boot/vmlinuz-{release}").into(),
        format!("/lib/modules/{release}/vmlinuz").into(),
    ];
    let remedy = "give --kernel, or install Husk from its tarball, which has one";
    let kernel = places.into_iter().find(|path| path.is_file());
    let kernel = kernel.with_context(|| format!("/boot has no kernel {release}; {remedy}"))?;
    File::open(&kernel)
        .with_context(|| format!("cannot read the kernel {}; {remedy}", kernel.display()))?;
    Ok(kernel)
}

fn seabios_file(name: &str) -> Option<PathBuf> {
    let places = SEABIOS_FOLDERS.map(|folder| own_folder().join(folder).join(name));
    places.into_iter().find(|path| path.is_file())
}

/// Finds SeaBIOS.
pub fn bios() -> Result<PathBuf> {
    let found = seabios_file("bios-256k.bin").or_else(|| seabios_file("bios.bin"));
    found.context("booting a disk needs SeaBIOS: install the package seabios, or give --firmware")
}

/// Finds the video BIOS with which SeaBIOS draws on the screen.
pub fn video_bios() -> Result<PathBuf> {
    seabios_file("vgabios-bochs-display.bin")
        .context("a screen under a BIOS needs SeaVGABIOS: install the package seabios")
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
        release_of(kernel)?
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

/// The kernel's release, as `uname -r` prints it. It is cached, since finding it in an ELF file
/// means reading megabytes.
pub(crate) fn release_of(kernel: &Path) -> io::Result<Option<String>> {
    let file = File::open(kernel)?;
    let make = |mut output: &File| output.write_all(release(&file)?.unwrap_or_default().as_bytes());
    match Cache::of_user().and_then(|cache| cache.get(&file, "release", make).ok()) {
        Some(cached) => Ok(Some(io::read_to_string(cached)?).filter(|it| !it.is_empty())),
        None => release(File::open(kernel)?),
    }
}

/// Reads it from a bzImage's header, or from an ELF file's banner.
fn release(mut kernel: impl Read) -> io::Result<Option<String>> {
    const BANNER: &[u8] = b"Linux version ";
    const CHUNK_LEN: u64 = 256 << 10;
    const OVERLAP: usize = 128;
    let mut window = Vec::new();
    kernel.by_ref().take(CHUNK_LEN).read_to_end(&mut window)?;
    if let Some([b'H', b'd', b'r', b'S', .., low, high]) = window.get(0x202..0x210) {
        let start = 0x200 + usize::from(u16::from_le_bytes([*low, *high]));
        return Ok(window.get(start..).and_then(first_word));
    }
    loop {
        let found = memmem::find_iter(&window, BANNER)
            .find_map(|at| first_word(&window[at + BANNER.len()..]));
        window.drain(..window.len().saturating_sub(OVERLAP));
        if found.is_some() || kernel.by_ref().take(CHUNK_LEN).read_to_end(&mut window)? == 0 {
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
