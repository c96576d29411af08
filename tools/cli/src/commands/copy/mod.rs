//! `husk cp`
//!
//! `husk-agent` takes and gives a whole copy as one tar archive. For other agents there is
//! [`by_programs`].

mod by_programs;
mod guest;

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind};
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result, bail};
use archive::{Unpacker, base_name};
use protocol::api::FaultKind;
use protocol::frame::MAX_PAYLOAD;

use self::guest::{DEFAULT_MODE, Guest, fault_kind, utf8};
use crate::stdio;
use crate::target::{Target, parse_name};

#[derive(clap::Args)]
#[command(after_help = "\
A path in the guest is NAME:PATH, or just :PATH. A local path of - is standard input or output.

Examples:
  husk cp app.conf :/etc/
  husk cp web:/var/log ./logs")]
/// The arguments of `husk cp`.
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
        target.find_set_up().map(|vm| Guest(vm.api))
    };
    let left_out = match (in_guest(&source), in_guest(&destination)) {
        (None, Some((name, path))) => upload(&guest(name)?, source.as_ref(), path)?,
        (Some((name, path)), None) => download(&guest(name)?, path, destination.as_ref())?,
        _ => bail!("exactly one of the two paths must be in the guest, as NAME:PATH or :PATH"),
    };
    for path in left_out {
        log::info!("left out {path:?}, which is not a file");
    }
    Ok(())
}

fn in_guest(text: &str) -> Option<(&str, &str)> {
    text.split_once(':')
        .filter(|(name, _)| name.is_empty() || parse_name(name).is_ok())
}

/// Whether the agent or the VMM cannot do archives, as opposed to having tried and failed.
fn lacks_archives(error: &anyhow::Error) -> bool {
    use FaultKind::{BadRequest, Disabled, Unsupported};
    matches!(
        fault_kind(error),
        None | Some(BadRequest | Disabled | Unsupported)
    )
}

/// Copies into the guest. Returns the special files that were left out.
fn upload(guest: &Guest, local: &Path, remote: &str) -> Result<Vec<PathBuf>> {
    if local == Path::new("-") {
        return guest
            .write(remote, DEFAULT_MODE, stdio::STDIN)
            .map(|()| Vec::new());
    }
    let metadata =
        fs::metadata(local).with_context(|| format!("cannot read {}", local.display()))?;
    let goes_inside = guest.probe(&format!("{remote}/.")) == Some(FaultKind::IsFolder)
        || remote.ends_with('/') && !metadata.is_dir();
    let (folder, name) = if goes_inside {
        (format!("{remote}/"), base_name(utf8(local)?))
    } else {
        match remote.trim_end_matches('/').rsplit_once('/') {
            Some((folder, name)) => (format!("{folder}/"), name),
            None => ("./".into(), remote.trim_end_matches('/')),
        }
    };
    // A device or a pipe has no size to put in an archive.
    if metadata.is_file() || metadata.is_dir() {
        let (uploaded, packed) = upload_archive(guest, local, &folder, name)?;
        match (uploaded, packed) {
            (Err(error), _) if lacks_archives(&error) => {}
            (_, Err(error)) if error.kind() != ErrorKind::BrokenPipe => {
                return Err(error).with_context(|| format!("cannot copy {}", local.display()));
            }
            (uploaded, packed) => return uploaded.and_then(|()| Ok(packed?)),
        }
    }
    by_programs::upload(guest, local, &metadata, &folder, name)
}

/// Packs and sends at once. Returns the outcomes of both, since either failure causes the other.
fn upload_archive(
    guest: &Guest,
    local: &Path,
    folder: &str,
    name: &str,
) -> Result<(Result<()>, io::Result<Vec<PathBuf>>)> {
    let (reader, writer) = io::pipe()?;
    let writer = BufWriter::with_capacity(MAX_PAYLOAD, writer);
    Ok(thread::scope(|scope| {
        let packer = scope.spawn(|| archive::pack(local, name.as_ref(), writer));
        let uploaded = guest.write_archive(folder, reader);
        (uploaded, packer.join().expect("packing does not panic"))
    }))
}

/// Copies out of the guest. Returns the special files that were left out.
fn download(guest: &Guest, remote: &str, local: &Path) -> Result<Vec<PathBuf>> {
    if local == Path::new("-") {
        io::copy(&mut guest.read(remote)?.body(), &mut { stdio::STDOUT })?;
        return Ok(Vec::new());
    }
    let name = base_name(remote);
    let local = if local.is_dir() {
        local.join(name)
    } else {
        local.into()
    };
    // A device or a pipe is written to, as `cp` does.
    if fs::metadata(&local).is_ok_and(|existing| !existing.is_file() && !existing.is_dir()) {
        io::copy(&mut guest.read(remote)?.body(), &mut File::create(&local)?)?;
        return Ok(Vec::new());
    }
    let failed = || format!("cannot copy to {}", local.display());
    match guest.read_archive(remote) {
        Ok(response) => {
            let mut unpacker = Unpacker::confined(&local, name.as_ref());
            unpacker.unpack(response.body()).with_context(failed)?;
            unpacker.finish().with_context(failed)
        }
        Err(error) if lacks_archives(&error) => by_programs::download(guest, remote, &local),
        Err(error) => Err(error),
    }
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
}
