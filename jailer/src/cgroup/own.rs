//! A cgroup of the VM's own, as Firecracker's `--cgroup` and `--parent-cgroup` make it.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::{CgroupMount, Cgroups};
use crate::args::{Args, CgroupSetting};
use crate::error::{Context, Result};
use crate::procfs::ProcFs;

/// The path of the VM's own cgroup, `parent/id`, which is the same in every hierarchy.
pub struct OwnCgroup<'a> {
    pub parent: &'a Path,
    pub id: &'a str,
}

impl OwnCgroup<'_> {
    /// Makes the cgroups that `args` asks for. `made` is called with each folder that is made for
    /// this VM alone.
    pub fn create(
        &self,
        proc: &ProcFs,
        args: &Args,
        mut made: impl FnMut(&Path) -> Result<()>,
    ) -> Result<Cgroups> {
        let mut cgroups = Cgroups::default();
        let is_v2 = args.cgroup_version == 2;
        if args.cgroup.is_empty() && !is_v2 {
            return Ok(cgroups);
        }
        let mounts = CgroupMount::list(&proc.myself()?)?;
        let hierarchy = |controller: &str| {
            let mount = mounts
                .iter()
                .find(|mount| mount.has(if is_v2 { "" } else { controller }));
            let missing = || {
                format!(
                    "no version {} hierarchy with it is mounted; see --cgroup-version",
                    args.cgroup_version
                )
            };
            mount
                .map(|mount| &mount.point)
                .ok_or_else(missing)
                .context(format_args!("use the {controller} controller"))
        };
        let mut folders: Vec<PathBuf> = Vec::new();
        let mut make = |top: &Path, folders: &mut Vec<PathBuf>| {
            let folder = top.join(self.parent).join(self.id);
            if !folders.contains(&folder) {
                made(&folder)?;
                fs::create_dir_all(&folder)
                    .context(format_args!("make the cgroup {}", folder.display()))?;
                folders.push(folder.clone());
            }
            Ok(folder)
        };

        if args.cgroup.is_empty() {
            // The parent itself is joined, if it is there.
            let top = hierarchy("cgroup")?;
            let parent = top.join(self.parent);
            match fs::read_to_string(parent.join("cgroup.subtree_control")) {
                Err(_) => {}
                Ok(enabled) if enabled.trim().is_empty() => folders.push(parent),
                // A cgroup that passes controllers on to its children cannot hold processes.
                Ok(_) => drop(make(top, &mut folders)?),
            }
        }
        for CgroupSetting {
            controller,
            file,
            value,
        } in &args.cgroup
        {
            let top = hierarchy(controller)?;
            let folder = make(top, &mut folders)?;
            if is_v2 {
                enable(top, &folder, controller).context(format_args!(
                    "enable the {controller} controller for {}",
                    folder.display()
                ))?;
            } else if controller == "cpuset" {
                inherit_cpuset(top, &folder).context(format_args!(
                    "give {} its parent's CPUs and memory nodes",
                    folder.display()
                ))?;
            }
            write(&folder.join(file), value)
                .context(format_args!("set {file}={value} in {}", folder.display()))?;
        }
        folders
            .into_iter()
            .try_for_each(|folder| cgroups.add(folder, is_v2))?;
        Ok(cgroups)
    }
}

/// The cgroups from `top` down to the parent of `folder`.
fn ancestry<'a>(top: &Path, folder: &'a Path) -> Vec<&'a Path> {
    let mut folders: Vec<_> = folder
        .ancestors()
        .skip(1)
        .take_while(|folder| folder.starts_with(top))
        .collect();
    folders.reverse();
    folders
}

fn enable(top: &Path, folder: &Path, controller: &str) -> io::Result<()> {
    // Files such as cgroup.max.depth belong to no controller.
    if controller == "cgroup" {
        return Ok(());
    }
    if !fs::read_to_string(top.join("cgroup.controllers"))?
        .split_whitespace()
        .any(|name| name == controller)
    {
        return Err(io::Error::other("the version 2 hierarchy does not have it"));
    }
    ancestry(top, folder).into_iter().try_for_each(|ancestor| {
        write(
            &ancestor.join("cgroup.subtree_control"),
            &format!("+{controller}"),
        )
    })
}

/// A new version 1 cpuset is empty, and takes no process until it has CPUs and memory nodes.
fn inherit_cpuset(top: &Path, folder: &Path) -> io::Result<()> {
    for file in ["cpuset.cpus", "cpuset.mems"] {
        let mut inherited = String::new();
        for cgroup in ancestry(top, folder).into_iter().chain([folder]) {
            match fs::read_to_string(cgroup.join(file))? {
                value if value.trim().is_empty() => write(&cgroup.join(file), &inherited)?,
                value => inherited = value,
            }
        }
    }
    Ok(())
}

fn write(file: &Path, value: &str) -> io::Result<()> {
    fs::File::options()
        .write(true)
        .open(file)?
        .write_all(value.as_bytes())
}
