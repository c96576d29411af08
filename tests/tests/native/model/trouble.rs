//! What can go wrong while a command runs.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::Duration;

use husk_tests::*;
use rustix::mount::{MountFlags, UnmountFlags};

/// Random choices, which are the same for the same seed.
pub struct Dice(pub u64);

impl Dice {
    /// A number below `sides`.
    pub fn roll(&mut self, sides: u64) -> u64 {
        self.0 = (self.0.wrapping_mul(6_364_136_223_846_793_005)).wrapping_add(1);
        (self.0 >> 33) % sides
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.roll(choices.len() as u64) as usize]
    }
}

/// A process to kill.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Victim {
    Command,
    Run,
    Vmm,
    TargetRun,
    TargetVmm,
}

/// What befalls one command.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trouble {
    None,
    /// The host's disk has only this many KiB free.
    FullDisk(u64),
    /// SIGKILL comes this long after the command has started.
    Kill(Victim, Duration),
}

impl Trouble {
    /// `usual_time` is how long the command takes, so that a kill can hit any part of it.
    pub fn choose(dice: &mut Dice, victims: &[Victim], usual_time: Duration) -> Self {
        let (victim, percent) = (dice.pick(victims), dice.roll(120) as u32);
        let free_kib = dice.pick(&[0, 0, 64, 512, 4096]);
        match dice.roll(10) {
            0..6 => Self::None,
            6..8 => Self::FullDisk(free_kib),
            _ => Self::Kill(victim, usual_time * percent / 100),
        }
    }

    pub fn kills(self, victims: &[Victim]) -> bool {
        matches!(self, Self::Kill(victim, _) if victims.contains(&victim))
    }
}

/// The file system that holds the VM's disks and snapshots, until it is dropped.
pub struct HostDisk(pub PathBuf);

impl HostDisk {
    const ROOMY_KIB: u64 = 1 << 20;

    pub fn mount(at: PathBuf) -> Self {
        let (size, path) = (Self::ROOMY_KIB, at.display());
        shell(&format!("mount -t tmpfs -o size={size}k none {path}"));
        Self(at)
    }

    pub fn used_kib(&self) -> u64 {
        let usage = rustix::fs::fstatvfs(File::open(&self.0).unwrap()).unwrap();
        (usage.f_blocks - usage.f_bfree) * usage.f_frsize / 1024
    }

    /// Shrinking is quicker than filling. It is refused if the guest has written more meanwhile.
    pub fn leave_free(&self, kib: u64) {
        wait_until("a full disk", || self.resize(self.used_kib() + kib));
    }

    pub fn make_room(&self) {
        assert!(self.resize(Self::ROOMY_KIB));
    }

    pub fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.0).unwrap();
        Vec::from_iter(entries.map(|it| it.unwrap().file_name().into_string().unwrap()))
    }

    fn resize(&self, kib: u64) -> bool {
        rustix::mount::mount_remount(&self.0, MountFlags::empty(), format!("size={kib}k")).is_ok()
    }
}

impl Drop for HostDisk {
    fn drop(&mut self) {
        let _ = rustix::mount::unmount(&self.0, UnmountFlags::DETACH);
    }
}
