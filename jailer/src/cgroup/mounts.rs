//! Where the cgroup hierarchies are mounted.

use std::path::{Component, Path, PathBuf};

use crate::error::{Context, Result};
use crate::procfs::Process;

/// One mount of a cgroup hierarchy.
#[derive(Debug)]
pub struct CgroupMount {
    pub point: PathBuf,
    pub is_v2: bool,
    pub read_only: bool,
    /// The cgroup that the mount point shows.
    root: PathBuf,
    /// For version 1, these include the controllers.
    options: String,
}

impl CgroupMount {
    /// The latest come first, since they may cover earlier ones.
    pub fn list(process: &Process) -> Result<Vec<Self>> {
        let mounts = process.mounts().context("list the cgroup file systems")?;
        Ok(mounts.into_iter().rev().filter_map(Self::new).collect())
    }

    fn new(mount: mountinfo::Mount) -> Option<Self> {
        matches!(mount.fs_type.as_str(), "cgroup" | "cgroup2").then(|| Self {
            point: mount.mount_point,
            is_v2: mount.fs_type == "cgroup2",
            read_only: mount.read_only,
            root: mount.root,
            options: mount.super_options,
        })
    }

    /// Whether this is the hierarchy with these comma-separated controllers; none means version 2.
    pub fn has(&self, controllers: &str) -> bool {
        if self.is_v2 {
            return controllers.is_empty();
        }
        controllers
            .split(',')
            .all(|controller| self.options.split(',').any(|option| option == controller))
    }

    /// The folder of a cgroup, if this mount shows it.
    pub fn folder(&self, cgroup: &Path) -> Option<PathBuf> {
        let rest = cgroup.strip_prefix(&self.root).ok()?;
        rest.components()
            .all(|part| matches!(part, Component::Normal(_)))
            .then(|| self.point.join(rest))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_shows_only_what_is_under_its_root() {
        let line =
            r"37 36 0:33 /pods /host\040fs/cpu ro,relatime shared:9 - cgroup cgroup rw,cpu,cpuacct";
        let mount = mountinfo::parse(line.as_bytes())
            .find_map(CgroupMount::new)
            .unwrap();
        assert!(
            mount.read_only && mount.has("cpu,cpuacct") && !mount.has("cpuset") && !mount.has("")
        );
        assert_eq!(
            mount.folder("/pods/a".as_ref()),
            Some("/host fs/cpu/a".into())
        );
        assert_eq!(mount.folder("/pods2".as_ref()), None);
        assert_eq!(mount.folder("/pods/../a".as_ref()), None);
    }
}
