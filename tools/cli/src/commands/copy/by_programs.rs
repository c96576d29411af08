//! Copies with an agent that can only read files, write files and run programs.
//!
//! Each of those calls is slow, so a small folder goes through the guest's `tar` in one call. That
//! is only a short cut: without it, the files go one by one.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io::Cursor;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use archive::{Attributes, Unpacker, base_name};
use client::{AGENT_TIMEOUT, Response};
use protocol::Base64;
use protocol::api::{ExecRequest, FaultKind, MODE_HEADER};
use runner::exec;

use super::guest::{DEFAULT_MODE, Guest, fault_kind, utf8};

/// The most that the stock agent passes to a program, or takes from it.
const MAX_ARCHIVE_LEN: usize = 16 << 20;
/// About what a file adds to an archive, beside its contents.
const ENTRY_OVERHEAD: u64 = 1024;
/// Keeps a command line well within Linux's limit.
const PATHS_PER_COMMAND: usize = 200;

/// Runs a program that the copy cannot do without.
fn run(guest: &Guest, words: &[&str]) -> Result<String> {
    let output = exec::run_helper(&guest.0, words).context("cannot copy the folder")?;
    String::from_utf8(output).context("a name in the guest's folder is not UTF-8")
}

/// Copies `local` to `name` in `folder`, which ends in a slash. Returns what was left out.
pub fn upload(
    guest: &Guest,
    local: &Path,
    metadata: &Metadata,
    folder: &str,
    name: &str,
) -> Result<Vec<PathBuf>> {
    let remote = format!("{folder}{name}");
    let mut upload = Upload {
        guest,
        times: BTreeMap::new(),
        left_out: Vec::new(),
    };
    // In a folder that exists, `tar` would replace links to folders, and the owners of files.
    if metadata.is_dir()
        && guest.probe(&remote) == Some(FaultKind::NotFound)
        && let Some(left_out) = upload_with_tar(guest, local, folder, name)
    {
        upload.left_out = left_out;
        // BusyBox's `tar` restores the times of files only.
        upload.note_folder_times(local, remote)?;
    } else {
        upload.send(local, metadata, remote)?;
    }
    if let Err(error) = upload.set_times() {
        log::info!("modification times were not kept: {error:#}");
    }
    Ok(upload.left_out)
}

fn upload_with_tar(guest: &Guest, local: &Path, folder: &str, name: &str) -> Option<Vec<PathBuf>> {
    let mut buffer = vec![0; MAX_ARCHIVE_LEN];
    let mut output = Cursor::new(buffer.as_mut_slice());
    let left_out = archive::pack(local, name.as_ref(), &mut output).ok()?;
    let len = output.position() as usize;
    buffer.truncate(len);
    let request = ExecRequest {
        command: ["tar", "-xpf", "-", "-C", folder].map(String::from).into(),
        stdin: Some(Base64(buffer)),
        ..ExecRequest::default()
    };
    let outcome = exec::exec_buffered(&guest.0, &request, AGENT_TIMEOUT).ok()?;
    outcome.success.then_some(left_out)
}

/// A copy into the guest, file by file.
struct Upload<'a> {
    guest: &'a Guest,
    /// The guest's paths, by the modification time that they are to get.
    times: BTreeMap<i64, Vec<String>>,
    left_out: Vec<PathBuf>,
}

impl Upload<'_> {
    fn send(&mut self, local: &Path, metadata: &Metadata, remote: String) -> Result<()> {
        if metadata.is_symlink() {
            let target = fs::read_link(local)?;
            return run(self.guest, &["ln", "-sfn", "--", utf8(&target)?, &remote]).map(drop);
        }
        let keeps_time = if metadata.is_dir() {
            let is_new = self.guest.probe(&remote) != Some(FaultKind::IsFolder);
            self.send_folder(local, metadata, &remote)?;
            is_new
        } else {
            let file =
                File::open(local).with_context(|| format!("cannot read {}", local.display()))?;
            self.guest
                .write(&remote, metadata.mode(), file)
                .with_context(|| format!("cannot copy {}", local.display()))?;
            metadata.is_file()
        };
        if keeps_time {
            self.times.entry(metadata.mtime()).or_default().push(remote);
        }
        Ok(())
    }

    fn send_folder(&mut self, local: &Path, metadata: &Metadata, remote: &str) -> Result<()> {
        let mode = format!("{:o}", metadata.mode() & 0o1777);
        run(self.guest, &["mkdir", "-p", "-m", &mode, "--", remote])?;
        for entry in
            fs::read_dir(local).with_context(|| format!("cannot read {}", local.display()))?
        {
            let entry = entry?;
            let (path, metadata) = (entry.path(), entry.metadata()?);
            if metadata.is_file() || metadata.is_dir() || metadata.is_symlink() {
                self.send(
                    &path,
                    &metadata,
                    format!("{remote}/{}", base_name(utf8(&path)?)),
                )?;
            } else {
                self.left_out.push(path);
            }
        }
        Ok(())
    }

    fn note_folder_times(&mut self, local: &Path, remote: String) -> Result<()> {
        for entry in fs::read_dir(local)? {
            let entry = entry?;
            if let (true, Some(name)) = (entry.file_type()?.is_dir(), entry.file_name().to_str()) {
                self.note_folder_times(&entry.path(), format!("{remote}/{name}"))?;
            }
        }
        self.times
            .entry(fs::metadata(local)?.mtime())
            .or_default()
            .push(remote);
        Ok(())
    }

    fn set_times(&self) -> Result<()> {
        for (seconds, paths) in &self.times {
            let date = format!("@{seconds}");
            for paths in paths.chunks(PATHS_PER_COMMAND) {
                let mut words = vec!["touch", "-c", "-d", &date, "--"];
                words.extend(paths.iter().map(String::as_str));
                exec::run_helper(&self.guest.0, &words)?;
            }
        }
        Ok(())
    }
}

/// What `stat` says of a path in the guest.
#[derive(Clone, Copy)]
struct Stat {
    attributes: Attributes,
    len: u64,
}

/// One result for each path. They are all `None` if the guest has no working `stat`.
fn stat(guest: &Guest, paths: &[String]) -> Vec<Option<Stat>> {
    let parse = |line: &str| {
        let mut fields = line.split(' ');
        let mode = u32::from_str_radix(fields.next()?, 8).ok()?;
        let modified = fields.next()?.parse().ok();
        let len = fields.next()?.parse().ok()?;
        Some(Stat {
            attributes: Attributes { mode, modified },
            len,
        })
    };
    let mut stats = Vec::new();
    for paths in paths.chunks(PATHS_PER_COMMAND) {
        let mut words = vec!["stat", "-L", "-c", "%a %Y %s", "--"];
        words.extend(paths.iter().map(String::as_str));
        let output = run(guest, &words).unwrap_or_else(|error| {
            log::info!(
                "permissions and times may not be kept: {}",
                error.root_cause()
            );
            String::new()
        });
        let mut lines = output.lines();
        stats.extend(paths.iter().map(|_| lines.next().and_then(parse)));
    }
    stats
}

/// Copies `remote` to `local`. Returns what was left out.
pub fn download(guest: &Guest, remote: &str, local: &Path) -> Result<Vec<PathBuf>> {
    let mut unpacker = Unpacker::confined(local, ".".as_ref());
    let mut left_out = Vec::new();
    match guest.read(remote) {
        Err(error) if fault_kind(&error) == Some(FaultKind::IsFolder) => {
            left_out = download_folder(guest, remote, &mut unpacker)?;
        }
        response => {
            // The stock agent serves one call at a time, so `stat` takes its turn between reads.
            let response = response?;
            let stat = stat(guest, &[remote.into()])[0];
            save(&unpacker, ".".as_ref(), stat, response)?;
        }
    }
    left_out.extend(unpacker.finish()?);
    Ok(left_out)
}

fn download_folder(guest: &Guest, remote: &str, unpacker: &mut Unpacker) -> Result<Vec<PathBuf>> {
    // With these, `find` takes no name for an option, and follows a link to the folder.
    let prefix = if remote.starts_with('/') { "" } else { "./" };
    let root = format!("{prefix}{}/", remote.trim_end_matches('/'));
    let find = |test: &[&str]| -> Result<Vec<String>> {
        let found = run(guest, &[&["find", &root], test, &["-print0"]].concat())?;
        Ok(found.split_terminator('\0').map(String::from).collect())
    };
    // The unpacker refuses `..`.
    let name = |path: &str| {
        Path::new(path)
            .strip_prefix(&root)
            .unwrap_or("..".as_ref())
            .to_owned()
    };

    let files = find(&["-type", "f"])?;
    let stats = stat(guest, &files);
    if fits_in_archive(&stats)
        && let Ok(archive) = exec::run_helper(&guest.0, &["tar", "-cf", "-", "-C", &root, "."])
    {
        unpacker.unpack(archive.as_slice())?;
        // `tar` does not even list these.
        return Ok(find(&["-type", "s"])?
            .into_iter()
            .map(PathBuf::from)
            .collect());
    }

    let folders = find(&["-type", "d"])?;
    for (path, stat) in folders.iter().zip(stat(guest, &folders)) {
        let unknown = Attributes {
            mode: 0o755,
            modified: None,
        };
        unpacker.add_folder(&name(path), stat.map_or(unknown, |stat| stat.attributes))?;
    }
    for (path, stat) in files.iter().zip(stats) {
        save(unpacker, &name(path), stat, guest.read(path)?)?;
    }
    for path in find(&["-type", "l"])? {
        let output = run(guest, &["readlink", &path])?;
        let target = output.strip_suffix('\n').unwrap_or(&output);
        unpacker.add_symlink(&name(&path), target.as_ref())?;
    }
    let others = find(&["!", "-type", "d", "!", "-type", "f", "!", "-type", "l"])?;
    Ok(others.into_iter().map(PathBuf::from).collect())
}

fn fits_in_archive(files: &[Option<Stat>]) -> bool {
    let total = files.iter().flatten().fold(0, |total: u64, file| {
        total
            .saturating_add(file.len)
            .saturating_add(ENTRY_OVERHEAD)
    });
    // The files of /proc all claim to be empty, and `tar` believes them.
    let has_contents = files.iter().flatten().any(|file| file.len > 0);
    has_contents && total < MAX_ARCHIVE_LEN as u64
}

fn save(unpacker: &Unpacker, name: &Path, stat: Option<Stat>, response: Response) -> Result<()> {
    let told = response
        .header(MODE_HEADER)
        .and_then(|mode| u32::from_str_radix(mode, 8).ok());
    let fallback = Attributes {
        mode: told.unwrap_or(DEFAULT_MODE),
        modified: None,
    };
    let attributes = stat.map_or(fallback, |stat| stat.attributes);
    unpacker
        .add_file(name, attributes, response.body())
        .context("cannot copy from the guest")
}
