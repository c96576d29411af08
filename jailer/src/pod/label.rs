//! The AppArmor profile or SELinux context of a pod, which the VMM takes on when it starts.

use std::fs::File;
use std::io::Write;

use rustix::fs::OFlags;

use crate::error::{Context, Result};
use crate::procfs::{ProcFs, Process};

/// A pod's label under the host's security module.
#[derive(Debug, PartialEq)]
pub enum Label {
    AppArmor(String),
    SeLinux(String),
}

impl Label {
    /// `None` if the process is unconfined, or the host has neither module.
    pub fn of(process: &Process) -> Option<Self> {
        // Reading the file of a module that is not active fails.
        match process.read_text("attr/apparmor/current") {
            Ok(text) => Self::parse_apparmor(&text),
            Err(_) => Self::parse_selinux(&process.read_text("attr/current").ok()?),
        }
    }

    /// The kernel writes `PROFILE (MODE)`, or just `unconfined`.
    fn parse_apparmor(text: &str) -> Option<Self> {
        let (profile, _mode) = text.trim_end().rsplit_once(" (")?;
        Some(Self::AppArmor(profile.into()))
    }

    /// The kernel writes `USER:ROLE:TYPE:LEVEL`, or a single word if no policy is loaded.
    fn parse_selinux(text: &str) -> Option<Self> {
        let context = text.trim_end_matches(['\0', '\n']);
        (context.split(':').count() >= 3).then(|| Self::SeLinux(context.into()))
    }

    /// Gives the label to the sockets that `make` makes. SELinux does not let a container accept
    /// connections on a socket that has the jailer's.
    pub fn apply_to_sockets<T>(&self, proc: &ProcFs, make: impl FnOnce() -> T) -> Result<T> {
        let Self::SeLinux(context) = self else {
            return Ok(make());
        };
        let set = |text: &str| {
            proc.myself()?
                .open("attr/sockcreate", OFlags::WRONLY)
                .and_then(|file| File::from(file).write_all(text.as_bytes()))
                .context(format_args!("give a socket the context {context:?}"))
        };
        set(context)?;
        let made = make();
        // A lone newline means the default again.
        set("\n").map(|()| made)
    }

    /// Has the next program that this process or its children run get the label.
    pub fn set_on_exec(&self, proc: &ProcFs) -> Result<()> {
        let (file, request, module, name) = match self {
            Self::AppArmor(name) => (
                "attr/apparmor/exec",
                format!("exec {name}"),
                "AppArmor profile",
                name,
            ),
            Self::SeLinux(name) => ("attr/exec", name.clone(), "SELinux context", name),
        };
        proc.myself()?
            .open(file, OFlags::WRONLY)
            .and_then(|file| File::from(file).write_all(request.as_bytes()))
            .context(format_args!(
                "give the VMM the pod's {module} {name:?}, which --keep-label would skip"
            ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_are_read_as_the_kernel_writes_them() {
        let profile = Label::parse_apparmor("my (own) profile (enforce)\n");
        assert_eq!(profile, Some(Label::AppArmor("my (own) profile".into())));
        let context = "system_u:system_r:container_t:s0:c1,c2";
        assert_eq!(
            Label::parse_selinux(&format!("{context}\0")),
            Some(Label::SeLinux(context.into()))
        );
        assert_eq!(Label::parse_apparmor("unconfined\n"), None);
        assert_eq!(Label::parse_selinux("kernel\0"), None);
    }
}
