//! Tests that take longer than CI can spare. `tools/dev long` runs them.
//!
//! A test that boots Linux has a name that starts with `linux`.

mod guide;
mod released;
mod sizes;
mod soak;
mod upgrade;

use std::path::PathBuf;

use husk_tests::Husk;

/// `husk run` on the folder that [`with_root`] makes.
const LINUX: &str = "run --kernel $FIXTURES/small-kernel/vmlinux --append quiet --rootfs root";

/// `husk run` on the bare-metal guest, which answers [`ask`].
const SHELL: &str = "run --kernel $GUEST --append do=shell -m 32";

/// One of the programs of the released commit.
fn released(name: &str) -> PathBuf {
    let folder = std::env::var_os("HUSK_RELEASED_DIR");
    PathBuf::from(folder.expect("`tools/dev long` runs this")).join(name)
}

/// With a folder `root` that has BusyBox.
fn with_root() -> Husk {
    let husk = Husk::with(&["small-kernel", "busybox", "helpers"]);
    husk.run(
        "mkdir -p root/bin; cp -L $FIXTURES/busybox/root/bin/busybox root/bin
         root/bin/busybox --install root/bin",
    );
    husk
}
