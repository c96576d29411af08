//! A jail's folder on the host, in Firecracker's layout: `BASE/PROGRAM/ID/root`.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, FileType, FlockOperation, Mode};
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use super::{create, make_folder, remove};
use crate::error::{Context, Result, bail};
use crate::privileges::User;
use crate::procfs::ProcFs;

/// Beside `root`, where the VMM cannot reach it.
const RECORD: &str = "jail.json";
const RECORD_VERSION: u32 = 1;

/// The contents of `jail.json`: the last VMM that ran in the jail, and its cgroups.
#[derive(Default, Serialize, Deserialize)]
struct JailRecord {
    version: u32,
    vmm: Option<ProcessIdentity>,
    cgroups: Vec<PathBuf>,
}

/// A process id, with what tells that process from any later one with the same id.
#[derive(PartialEq, Serialize, Deserialize)]
struct ProcessIdentity {
    pid: i32,
    start_time: u64,
    boot_id: String,
}

impl ProcessIdentity {
    fn of(proc: &ProcFs, pid: Pid) -> io::Result<Self> {
        Ok(Self {
            pid: pid.as_raw_pid(),
            start_time: proc.process(pid)?.start_time()?,
            boot_id: proc.boot_id()?,
        })
    }
}

/// A jail in which no VMM runs, locked against other jailers.
pub struct Jail {
    path: PathBuf,
    folder: OwnedFd,
    root: OwnedFd,
    pid_file: OsString,
    record: JailRecord,
}

impl Jail {
    pub fn path(base: &Path, program: &OsStr, id: &str) -> PathBuf {
        base.join(program).join(id)
    }

    /// Makes the jail, or takes over one whose VMM has ended.
    pub fn claim(proc: &ProcFs, base: &Path, program: &OsStr, id: &str) -> Result<Self> {
        let path = Self::path(base, program, id);
        let action = format!("make the jail {}", path.display());
        let jails = base.join(program);
        let jails = std::fs::create_dir_all(&jails)
            .and_then(|()| File::open(&jails))
            .context(&action)?;
        let folder = make_folder(jails.as_fd(), id.as_ref(), 0o755).context(&action)?;
        if fs::flock(&folder, FlockOperation::NonBlockingLockExclusive).is_err() {
            bail!("the jail {} is in use by another jailer", path.display());
        }
        // A crash can leave half a record, but then no VMM was left running either.
        let record: JailRecord = std::fs::read(path.join(RECORD))
            .ok()
            .and_then(|json| serde_json::from_slice(&json).ok())
            .unwrap_or_default();
        if record.version > RECORD_VERSION {
            bail!("the jail {} belongs to a newer husk-jailer", path.display());
        }
        if let Some(vmm) = &record.vmm
            && Pid::from_raw(vmm.pid.max(0))
                .and_then(|pid| ProcessIdentity::of(proc, pid).ok())
                .as_ref()
                == Some(vmm)
        {
            bail!(
                "the jail {} is in use: its VMM runs as process {}",
                path.display(),
                vmm.pid
            );
        }
        let root = make_folder(folder.as_fd(), "root".as_ref(), 0o700).context(&action)?;
        let mut pid_file = program.to_owned();
        pid_file.push(".pid");
        Ok(Self {
            path,
            folder,
            root,
            pid_file,
            record: JailRecord {
                version: RECORD_VERSION,
                vmm: None,
                ..record
            },
        })
    }

    pub fn root(&self) -> BorrowedFd<'_> {
        self.root.as_fd()
    }

    /// Gives `user` the folders and device nodes that Firecracker's clients count on.
    pub fn populate(&self, user: &User) -> Result<()> {
        let (uid, gid) = (Some(user.uid), Some(user.gid));
        let own = |folder: OwnedFd| -> io::Result<OwnedFd> {
            Ok(fs::fchown(&folder, uid, gid).map(|()| folder)?)
        };
        let folders = || {
            fs::fchmod(&self.root, Mode::RWXU)?;
            fs::fchown(&self.root, uid, gid)?;
            remove(self.root(), &self.pid_file)?;
            own(make_folder(self.root(), "run".as_ref(), 0o700)?)?;
            let dev = own(make_folder(self.root(), "dev".as_ref(), 0o700)?)?;
            let net = own(make_folder(dev.as_fd(), "net".as_ref(), 0o700)?)?;
            io::Result::Ok((dev, net))
        };
        let (dev, net) = folders().context(format_args!(
            "make the folders in {}/root",
            self.path.display()
        ))?;
        for (folder, path) in [
            (&dev, "/dev/kvm"),
            (&net, "/dev/net/tun"),
            (&dev, "/dev/vhost-net"),
            (&dev, "/dev/urandom"),
            (&dev, "/dev/userfaultfd"),
        ] {
            // If the VM needs a device that the host lacks, the VMM says so.
            let Ok(device) = fs::stat(path) else { continue };
            let name = Path::new(path).file_name().unwrap_or_default();
            let make = || {
                remove(folder.as_fd(), name)?;
                fs::mknodat(
                    folder,
                    name,
                    FileType::CharacterDevice,
                    Mode::RUSR | Mode::WUSR,
                    device.st_rdev,
                )?;
                io::Result::Ok(fs::chownat(
                    folder,
                    name,
                    uid,
                    gid,
                    AtFlags::SYMLINK_NOFOLLOW,
                )?)
            };
            make().context(format_args!("make {path} in the jail"))?;
        }
        Ok(())
    }

    /// Notes a cgroup that is to go when the jail does.
    pub fn record_cgroup(&mut self, folder: &Path) -> Result<()> {
        if !self.record.cgroups.iter().any(|known| known == folder) {
            self.record.cgroups.push(folder.into());
        }
        self.save()
    }

    /// Notes the VMM, for later jailers and in the pid file.
    pub fn record_vmm(&mut self, proc: &ProcFs, pid: Pid) -> Result<()> {
        // A VMM that has already ended has no identity, and need not keep other jailers out.
        self.record.vmm = ProcessIdentity::of(proc, pid).ok();
        self.save()?;
        write(
            self.root(),
            &self.pid_file,
            pid.as_raw_pid().to_string().as_bytes(),
        )
        .context("write the pid file")
    }

    /// Writes a file for the VMM's client to read.
    pub fn publish(&self, name: &str, text: &str) -> Result<()> {
        write(self.root(), name.as_ref(), text.as_bytes())
            .context(format_args!("write {name} in the jail"))
    }

    fn save(&self) -> Result<()> {
        let action = format!("write {}/{RECORD}", self.path.display());
        write(
            self.folder.as_fd(),
            RECORD.as_ref(),
            &serde_json::to_vec(&self.record).context(&action)?,
        )
        .context(action)
    }

    /// Removes the jail, all that is in it, and its cgroups.
    pub fn remove(self, proc: &ProcFs) -> Result<()> {
        let action = format!("remove the jail {}", self.path.display());
        // What someone has mounted in the jail lives elsewhere, and is not ours to delete.
        let path = std::fs::canonicalize(&self.path).context(&action)?;
        let mounts = proc.myself()?.mounts().context(&action)?;
        if let Some(mount) = mounts
            .iter()
            .find(|mount| mount.mount_point.starts_with(&path))
        {
            bail!(
                "cannot {action}: something is mounted on {}",
                mount.mount_point.display()
            );
        }
        for cgroup in &self.record.cgroups {
            match std::fs::remove_dir(cgroup) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                result => result.context(format_args!("remove the cgroup {}", cgroup.display()))?,
            }
        }
        std::fs::remove_dir_all(path).context(action)
    }
}

fn write(folder: BorrowedFd, name: &OsStr, bytes: &[u8]) -> io::Result<()> {
    File::from(create(folder, name)?).write_all(bytes)
}
