//! Loads the drivers that a distribution's kernel has as modules.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};

use protocol::modules::{
    FS_DRIVERS, PACKED_FOLDER, ROOT_DRIVERS, SCSI_DRIVERS, WATCHDOG_DRIVERS, load_order_of,
    load_order_with,
};
use rustix::io::Errno;
use rustix::system::{finit_module, init_module, uname};

use super::warn;
use crate::error::Context;

/// `MODULE_INIT_COMPRESSED_FILE`
const KERNEL_UNPACKS: i32 = 4;

pub fn load_all() {
    // `husk run` packs these only for a VM that needs them.
    let optional = [
        &SCSI_DRIVERS[..],
        &FS_DRIVERS,
        &WATCHDOG_DRIVERS,
        &ROOT_DRIVERS,
    ]
    .concat();
    for (folder, more) in [
        (PathBuf::from(PACKED_FOLDER), optional),
        (installed_folder(), Vec::new()),
    ] {
        let Ok(modules_dep) = fs::read_to_string(folder.join("modules.dep")) else {
            continue;
        };
        for file in load_order_with(&modules_dep, &more) {
            warn(load(&folder.join(file)).context(format!("load the module {file}")));
        }
        return;
    }
}

fn installed_folder() -> PathBuf {
    Path::new("/lib/modules").join(&*uname().release().to_string_lossy())
}

/// Has the kernel run this program when it wants a module, in a root that has no `modprobe`.
pub fn stand_in_for_modprobe() {
    if !Path::new("/sbin/modprobe").exists() {
        // A kernel without modules lacks the file.
        let _ = fs::write("/proc/sys/kernel/modprobe", "/proc/1/exe");
    }
}

/// Loads the module that the kernel asks for, by its name or an alias such as `fs-xfs`.
pub fn load_on_request(wanted: &str) -> io::Result<()> {
    let folder = installed_folder();
    let read = |name| fs::read_to_string(folder.join(name));
    let (modules_dep, aliases) = (read("modules.dep")?, read("modules.alias")?);
    let soft_needs = read("modules.softdep").unwrap_or_default();
    let mut names = Vec::new();
    for module in resolve_alias(&aliases, wanted) {
        let start = format!("softdep {module} pre: ");
        let needs = (soft_needs.lines()).filter_map(|line| line.strip_prefix(&start));
        let needs = needs.flat_map(|line| line.split(' ').take_while(|word| *word != "post:"));
        names.extend(needs.flat_map(|need| resolve_alias(&aliases, need)));
        names.push(module);
    }
    let names = Vec::from_iter(names.iter().map(String::as_str));
    // Of the modules behind one alias, some may not suit this processor.
    let files = load_order_of(&modules_dep, &names);
    let loaded = files.iter().map(|file| load(&folder.join(file)));
    loaded.fold(Err(io::ErrorKind::NotFound.into()), Result::or)
}

/// The modules that `name` may mean. Patterns are left out: they are for hardware, which the
/// kernel does not ask for by itself.
fn resolve_alias(aliases: &str, name: &str) -> Vec<String> {
    let start = format!("alias {name} ");
    let modules = aliases.lines().filter_map(|line| line.strip_prefix(&start));
    let all = modules.chain([name]);
    all.map(|module| module.replace('-', "_")).collect()
}

fn load(path: &Path) -> io::Result<()> {
    let file = File::open(path)?;
    let extension = path.extension().unwrap_or_default();
    let loaded = match finit_module(
        &file,
        c"",
        if extension == "ko" { 0 } else { KERNEL_UNPACKS },
    ) {
        // Kernels that cannot unpack a module are older than the use of anything but xz.
        Err(Errno::INVAL | Errno::OPNOTSUPP) if extension == "xz" => {
            let mut image = Vec::new();
            lzma_rs::xz_decompress(&mut BufReader::new(file), &mut image)
                .map_err(io::Error::other)?;
            init_module(&image, c"")
        }
        loaded => loaded,
    };
    match loaded {
        // It is loaded already, or this VM lacks its device.
        Ok(()) | Err(Errno::EXIST | Errno::NODEV) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}
