//! Cgroups for tests, on version 1, version 2 and hybrid hosts.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

/// A new cgroup in the version 2 hierarchy and in version 1's `pids`, `cpu` and `memory`, where
/// they are mounted.
pub struct Cgroup {
    pub name: String,
    pub folders: Vec<PathBuf>,
}

impl Cgroup {
    #[expect(
        clippy::new_without_default,
        reason = "it creates something on the host"
    )]
    pub fn new() -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let name = format!(
            "husk-test-{}-{}",
            std::process::id(),
            COUNT.fetch_add(1, Ordering::Relaxed)
        );
        let hierarchies = ["", "unified", "pids", "cpu", "memory"]
            .map(|hierarchy| Path::new("/sys/fs/cgroup").join(hierarchy));
        let mounted = hierarchies
            .iter()
            .filter(|top| top.join("cgroup.procs").exists());
        let folders: Vec<_> = mounted.map(|top| top.join(&name)).collect();
        assert!(
            !folders.is_empty(),
            "this test needs cgroups under /sys/fs/cgroup"
        );
        folders
            .iter()
            .for_each(|folder| fs::create_dir(folder).expect("this test needs root"));
        Self { name, folders }
    }

    /// Shell commands that move the shell into the cgroup.
    pub fn join_script(&self) -> String {
        self.folders
            .iter()
            .map(|folder| format!("echo 0 >{}/cgroup.procs\n", folder.display()))
            .collect()
    }

    /// The ids of the processes in the cgroup itself.
    pub fn processes(&self) -> Vec<u32> {
        fs::read_to_string(self.folders[0].join("cgroup.procs"))
            .unwrap()
            .lines()
            .map(|pid| pid.parse().unwrap())
            .collect()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let deadline = Instant::now() + Duration::from_secs(20);
        for folder in &self.folders {
            // Processes that have been killed take a moment to leave.
            while remove(folder).is_err() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(10));
            }
            assert!(
                !folder.exists() || std::thread::panicking(),
                "a process is left in {}",
                folder.display()
            );
        }
    }
}

fn remove(folder: &Path) -> std::io::Result<()> {
    fs::read_dir(folder)?
        .flatten()
        .filter(|entry| entry.path().is_dir())
        .try_for_each(|child| remove(&child.path()))?;
    fs::remove_dir(folder)
}
