//! From a process's start to the output of `echo` in a Linux guest.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use husk_tests::{Value, fixture, json, program, run, scratch};

use crate::peer::GuestConfig;
use crate::process::VmmProcess;
use crate::report::Direction::LowerIsBetter;
use crate::report::Row;
use crate::start::idle_guest;
use crate::{Bench, Sample};

const WORD: &str = "INIT";

/// The small kernel, with a copy of the busybox disk in `folder` as its root.
pub fn linux_guest(folder: &Path, init: &str) -> GuestConfig {
    fs::copy(fixture("bench-root/root.ext4"), folder.join("disk")).unwrap();
    // Firecracker's recommended arguments, without which it loses half a second.
    let tuning = "i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce";
    GuestConfig {
        kernel: fixture("small-kernel/vmlinux"),
        command_line: format!("console=ttyS0 quiet root=/dev/vda ro {tuning} init={init}"),
        ..idle_guest()
    }
}

pub fn all(bench: &mut Bench) {
    bench.measure("Linux to init", "ms", LowerIsBetter, 1, |peer| {
        let folder = scratch();
        // Linux hands init the words that it does not know.
        let guest = linux_guest(folder.path(), &format!("/bin/echo {WORD}"));
        let mut vmm =
            VmmProcess::spawn(&mut peer.unless_io_uring()?.command(&guest, folder.path()));
        Some(Sample(vmm.milliseconds_to_output(WORD), None))
    });

    let folder = scratch();
    let (folder, root) = (folder.path(), fixture("bench-root/root"));
    let row = |name| Row::new(name, "ms", LowerIsBetter);
    let (elf, bzimage) = (
        fixture("small-kernel/vmlinux"),
        fixture("small-kernel/bzImage"),
    );
    let boot = |kernel: &Path| {
        let mut command = husk(folder, ["run", "--quiet", "--kernel"]);
        command.arg(kernel).arg("--rootfs").arg(&root);
        command
    };
    let cold = warmed(|| echo(boot(&elf)));
    bench.compare(
        row("`husk run` on a bzImage"),
        1,
        warmed(|| echo(boot(&bzimage))),
        ("The same kernel as ELF", &cold),
    );

    let stock = bench.options.stock_kernel.clone();
    let stock = stock.unwrap_or_else(|| fixture("stock-kernel/vmlinuz"));
    let (name, on_stock) = (
        "`husk run` on Debian's kernel",
        warmed(|| echo(boot(&stock))),
    );
    bench.compare(row(name), 1, on_stock, ("The small kernel", &cold));

    let snapshot = LazyLock::new(|| {
        run(boot(&elf).args(["--detach", "--name", "original"]));
        run(&mut husk(
            folder,
            ["snapshot", "--stop", "--name", "original", "saved"],
        ));
        "saved"
    });
    let clone = || {
        echo(husk(
            folder,
            ["run", "--quiet", "--from-snapshot", *snapshot],
        ))
    };
    bench.compare(
        row("A clone's first command"),
        1,
        clone,
        ("A cold start", &cold),
    );

    let image = format!("oci-archive:{}", fixture("bench-root/image.tar").display());
    let from_image = warmed(|| {
        let mut command = husk(
            folder,
            ["run", "--quiet", "--network", "none", "--image", &image],
        );
        command.arg("--kernel").arg(&elf);
        echo(command)
    });
    bench.compare(
        row("`husk run --image`"),
        1,
        from_image,
        ("runc", warmed(|| runc(&root))),
    );
}

/// Runs `measure` once more before its first sample, which fills the caches.
fn warmed(measure: impl Fn() -> Sample) -> impl Fn() -> Sample {
    let once = std::sync::Once::new();
    move || {
        once.call_once(|| _ = measure());
        measure()
    }
}

/// `husk`, with its VMs and its caches in `folder`.
fn husk(folder: &Path, words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
    let mut command = Command::new(program("husk"));
    command.current_dir(folder).args(words);
    command
        .env("XDG_CACHE_HOME", folder)
        .env("HUSK_RUNTIME_DIR", folder.join("run"));
    command
}

fn echo(mut husk_run: Command) -> Sample {
    let run = VmmProcess::spawn(husk_run.args(["--", "echo", WORD]));
    Sample(run.time_and_finish(WORD), None)
}

/// A container on the image's files, which are unpacked already.
fn runc(root: &Path) -> Sample {
    let bundle = scratch();
    let runc = |words: &[&str]| {
        let mut command = Command::new("runc");
        command.current_dir(bundle.path()).args(words);
        command
    };
    run(&mut runc(&["spec"]));
    let path = bundle.path().join("config.json");
    let mut config: Value = fs::read_to_string(&path).unwrap().parse().unwrap();
    config["root"]["path"] = json!(root);
    config["process"]["terminal"] = false.into();
    config["process"]["args"] = json!(["echo", WORD]);
    fs::write(path, config.to_string()).unwrap();
    let container = VmmProcess::spawn(&mut runc(&["run", "husk-bench"]));
    Sample(container.time_and_finish(WORD), None)
}
