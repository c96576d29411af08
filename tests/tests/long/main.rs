//! Tests that take longer than CI can spare. `tools/dev long` runs them.
//!
//! A test that boots Linux has a name that starts with `linux`.

mod released;
mod sizes;

use husk_tests::Husk;

/// `husk run` on the folder that [`with_root`] makes.
const LINUX: &str = "run --kernel $FIXTURES/small-kernel/vmlinux --append quiet --rootfs root";

/// With a folder `root` that has BusyBox.
fn with_root() -> Husk {
    let husk = Husk::with(&["small-kernel", "busybox", "helpers"]);
    husk.run(
        "mkdir -p root/bin; cp -L $FIXTURES/busybox/root/bin/busybox root/bin
         root/bin/busybox --install root/bin",
    );
    husk
}
