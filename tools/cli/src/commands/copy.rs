//! `husk cp`
//!
//! Files go through the agent's file commands. Folders also need `mkdir`, `ln`, `find` and
//! `readlink` in the guest, since the agent's protocol has nothing for them.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use protocol::api::{FaultKind, MODE_HEADER};

use crate::api::{AGENT_PATIENCE, Api, Response, agent_route, fault_kind};
use crate::registry::{Target, parse_name};
use crate::terminal;
use crate::{session, stdio};

#[derive(clap::Args)]
#[command(after_help = "\
A path in the guest is NAME:PATH, or just :PATH. A local path of - is standard input or output.

Examples:
  husk cp app.conf :/etc/
  husk cp web:/var/log ./logs")]
pub struct Options {
    #[command(flatten)]
    target: Target,
    /// The file or folder to copy
    source: String,
    /// Its new name, or an existing folder to put it in
    destination: String,
}

pub fn run(
    Options {
        mut target,
        source,
        destination,
    }: Options,
) -> Result<()> {
    let mut guest = |name: &str| {
        target.name = (!name.is_empty())
            .then(|| name.into())
            .or(target.name.take());
        target.find().map(|vm| Guest(vm.api))
    };
    match (in_guest(&source), in_guest(&destination)) {
        (None, Some((name, path))) => guest(name)?.put(source.as_ref(), path),
        (Some((name, path)), None) => guest(name)?.get(path, destination.as_ref()),
        _ => bail!("exactly one of the two paths must be in the guest, as NAME:PATH or :PATH"),
    }
}

fn in_guest(text: &str) -> Option<(&str, &str)> {
    text.split_once(':')
        .filter(|(name, _)| name.is_empty() || parse_name(name).is_ok())
}

/// The name that a copy gets inside a folder. As for `cp`, `folder/.` means only its contents.
fn base_name(path: &str) -> &str {
    match path.trim_end_matches('/').rsplit('/').next() {
        None | Some("" | "..") => ".",
        Some(name) => name,
    }
}

fn text(path: &Path) -> Result<&str> {
    path.to_str()
        .with_context(|| format!("the agent's protocol cannot carry the name {path:?}"))
}

struct Guest(Api);

impl Guest {
    fn open(&self, path: &str) -> Result<Response> {
        self.0
            .fetch(&agent_route("/files", AGENT_PATIENCE, &[("path", path)]))?
            .accepted()
    }

    fn write(&self, path: &str, mode: u32, content: impl Read) -> Result<()> {
        let parameters = [("path", path), ("mode", &format!("{:o}", mode & 0o777))];
        self.0
            .upload(&agent_route("/files", AGENT_PATIENCE, &parameters), content)
    }

    fn run(&self, words: &[&str]) -> Result<String> {
        let output = session::output_of(&self.0, words).context("cannot copy the folder")?;
        String::from_utf8(output).context("a name in the guest's folder is not UTF-8")
    }

    fn put(&self, local: &Path, remote: &str) -> Result<()> {
        if local == Path::new("-") {
            return self.write(remote, 0o644, stdio::INPUT);
        }
        let metadata =
            fs::metadata(local).with_context(|| format!("cannot read {}", local.display()))?;
        let is_folder = self
            .open(&format!("{remote}/."))
            .err()
            .as_ref()
            .and_then(fault_kind);
        if is_folder == Some(FaultKind::IsFolder) || remote.ends_with('/') && !metadata.is_dir() {
            let name = base_name(text(local)?);
            return self.put_tree(
                local,
                &metadata,
                &format!("{}/{name}", remote.trim_end_matches('/')),
            );
        }
        self.put_tree(local, &metadata, remote)
    }

    fn put_tree(&self, local: &Path, metadata: &fs::Metadata, remote: &str) -> Result<()> {
        let mode = metadata.permissions().mode();
        let unreadable = || format!("cannot read {}", local.display());
        if metadata.is_symlink() {
            return self
                .run(&["ln", "-sfn", "--", text(&fs::read_link(local)?)?, remote])
                .map(drop);
        }
        if !metadata.is_dir() {
            let file = File::open(local).with_context(unreadable)?;
            return self
                .write(remote, mode, file)
                .with_context(|| format!("cannot copy {}", local.display()));
        }
        self.run(&[
            "mkdir",
            "-p",
            "-m",
            &format!("{:o}", mode & 0o777),
            "--",
            remote,
        ])?;
        for entry in fs::read_dir(local).with_context(unreadable)? {
            let entry = entry?;
            let (path, metadata) = (entry.path(), entry.metadata()?);
            if metadata.is_file() || metadata.is_dir() || metadata.is_symlink() {
                self.put_tree(
                    &path,
                    &metadata,
                    &format!("{remote}/{}", base_name(text(&path)?)),
                )?;
            } else {
                terminal::say(format_args!(
                    "left out {}, which is not a file",
                    path.display()
                ));
            }
        }
        Ok(())
    }

    fn get(&self, remote: &str, local: &Path) -> Result<()> {
        let opened = self.open(remote);
        if local == Path::new("-") {
            return Ok(io::copy(&mut opened?.body(), &mut { stdio::OUTPUT }).map(drop)?);
        }
        let local = if local.is_dir() {
            local.join(base_name(remote))
        } else {
            local.into()
        };
        match opened {
            Err(error) if fault_kind(&error) == Some(FaultKind::IsFolder) => {
                self.get_tree(remote, &local)
            }
            // The user's own link is followed, and a device is written to, as `cp` does.
            opened => match fs::metadata(&local) {
                Ok(existing) if !existing.is_file() => {
                    Ok(io::copy(&mut opened?.body(), &mut File::create(&local)?).map(drop)?)
                }
                _ => save(opened?, &fs::canonicalize(&local).unwrap_or(local)),
            },
        }
    }

    /// The guest chooses the names, so none may lead out of `local`, by `..` or by a link.
    fn get_tree(&self, remote: &str, local: &Path) -> Result<()> {
        let root = format!(
            "{}{}/",
            if remote.starts_with('/') { "" } else { "./" },
            remote.trim_end_matches('/')
        );
        let list = |test: &[&str]| -> Result<Vec<String>> {
            let found =
                self.run(&[&["find", &root, "-mindepth", "1"], test, &["-print0"]].concat())?;
            Ok(found.split_terminator('\0').map(String::from).collect())
        };
        let place = |path: &str| beneath(local, path.strip_prefix(&root).unwrap_or(".."), path);
        make_folder(local)?;
        for path in list(&["-type", "d"])? {
            make_folder(&place(&path)?)?;
        }
        for path in list(&["-type", "f"])? {
            save(self.open(&path)?, &place(&path)?)?;
        }
        for path in list(&["-type", "l"])? {
            let (target, link) = (self.run(&["readlink", &path])?, place(&path)?);
            let _ = fs::remove_file(&link);
            symlink(target.strip_suffix('\n').unwrap_or(&target), &link)
                .with_context(|| format!("cannot make the link {link:?}"))?;
        }
        for path in list(&["!", "-type", "d", "!", "-type", "f", "!", "-type", "l"])? {
            terminal::say(format_args!("left out {path:?}, which is not a file"));
        }
        Ok(())
    }
}

/// `root/relative`, if every folder on the way there is a real one.
fn beneath(root: &Path, relative: &str, shown: &str) -> Result<PathBuf> {
    let mut path = root.to_owned();
    for (depth, part) in Path::new(relative.trim_start_matches('/'))
        .components()
        .enumerate()
    {
        let is_safe = matches!(part, Component::Normal(_)) && (depth == 0 || !path.is_symlink());
        ensure!(
            is_safe,
            "the guest listed {shown:?}, which would lead out of {}",
            root.display()
        );
        path.push(part);
    }
    ensure!(
        path != root,
        "the guest listed the folder as a part of itself"
    );
    Ok(path)
}

fn make_folder(path: &Path) -> Result<()> {
    match fs::create_dir(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists && path.is_dir() => Ok(()),
        made => made.with_context(|| format!("cannot make the folder {path:?}")),
    }
}

/// Replaces `path` once all of the file is there.
fn save(response: Response, path: &Path) -> Result<()> {
    let mode = response
        .header(MODE_HEADER)
        .and_then(|mode| u32::from_str_radix(mode, 8).ok());
    let existing = fs::symlink_metadata(path)
        .ok()
        .filter(fs::Metadata::is_file);
    let attempt = || -> io::Result<()> {
        // Set-id bits from a guest are not to be trusted.
        let permissions = Permissions::from_mode(mode.unwrap_or(0o644) & 0o777);
        let folder = path.parent().unwrap_or(path);
        let mut file = tempfile::Builder::new()
            .prefix(".husk-")
            .permissions(permissions)
            .tempfile_in(folder)?;
        existing
            .map(|old| file.as_file().set_permissions(old.permissions()))
            .transpose()?;
        let mut body = response.body();
        while let Some(piece) = protocol::frame::read_payload(&mut body)? {
            io::Write::write_all(&mut file, &piece)?;
        }
        file.persist(path)
            .map(drop)
            .map_err(|failure| failure.error)
    };
    attempt().with_context(|| format!("cannot copy to {path:?}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_colon_means_the_guest_only_after_a_name() {
        assert_eq!(in_guest("web:/a:b"), Some(("web", "/a:b")));
        assert_eq!(in_guest(":file"), Some(("", "file")));
        assert_eq!(
            [in_guest("./a:b"), in_guest("log.12:30"), in_guest("plain")],
            [None; 3]
        );
    }

    #[test]
    fn a_guests_names_stay_in_the_folder() {
        let root = tempfile::tempdir().unwrap();
        symlink("elsewhere", root.path().join("link")).unwrap();
        let place = |relative| beneath(root.path(), relative, relative).ok();
        assert_eq!(place("/a/b"), Some(root.path().join("a/b")));
        assert_eq!(
            [place("a/../../b"), place("link/file"), place("")],
            [None, None, None]
        );
    }
}
