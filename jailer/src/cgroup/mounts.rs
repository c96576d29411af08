//! Where the cgroup hierarchies are mounted.

use std::path::{Component, Path, PathBuf};

use crate::error::{Result, Step};
use crate::procfs::{Process, unescape};

/// One mount of a cgroup hierarchy.
#[derive(Debug)]
pub struct Mount {
    pub point: PathBuf,
    pub is_v2: bool,
    pub read_only: bool,
    /// The cgroup that the mount point shows.
    root: PathBuf,
    /// For version 1, these include the controllers.
    options: String,
}

impl Mount {
    /// The latest come first, since they may cover earlier ones.
    pub fn list(process: &Process) -> Result<Vec<Self>> {
        let table = process
            .read_text("mountinfo")
            .step("list the cgroup file systems")?;
        Ok(table.lines().rev().filter_map(Self::parse).collect())
    }

    fn parse(line: &str) -> Option<Self> {
        let (mount, file_system) = line.split_once(" - ")?;
        let [kind @ ("cgroup" | "cgroup2"), _, options] =
            file_system.split(' ').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let [_, _, _, root, point, flags, ..] = mount.split(' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        Some(Self {
            point: unescape(point),
            is_v2: kind == "cgroup2",
            read_only: flags.starts_with("ro"),
            root: unescape(root),
            options: options.into(),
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
        let mount = Mount::parse(line).unwrap();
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
