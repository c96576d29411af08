//! Loads the drivers that a distribution's kernel has as modules.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};

use protocol::modules::{PACKED_FOLDER, load_order};
use rustix::io::Errno;
use rustix::system::{finit_module, init_module, uname};

use super::warn;
use crate::error::Context;

/// `MODULE_INIT_COMPRESSED_FILE`
const KERNEL_UNPACKS: i32 = 4;

pub fn load_all() {
    let installed = Path::new("/lib/modules").join(&*uname().release().to_string_lossy());
    for folder in [PathBuf::from(PACKED_FOLDER), installed] {
        let Ok(modules_dep) = fs::read_to_string(folder.join("modules.dep")) else {
            continue;
        };
        for file in load_order(&modules_dep) {
            warn(load(&folder.join(file)).cannot(format!("load the module {file}")));
        }
        return;
    }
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
