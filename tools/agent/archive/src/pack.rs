//! Makes an archive of a file or a folder.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tar::{Builder, EntryType, Header};

use crate::file::{at, open_file};

/// A tar header comes before the contents and holds their size, but the sizes of files in /proc
/// and /sys are wrong. So a file that claims to be no larger than this is read before it is packed.
const MAX_DOUBTED_LEN: u64 = 64 << 10;
const MAX_BUFFERED_LEN: u64 = 64 << 20;

/// The name that a copy of `path` gets inside a folder. As for `cp`, `folder/.` means its contents.
pub fn base_name(path: &str) -> &str {
    match path.trim_end_matches('/').rsplit('/').next() {
        None | Some("" | "..") => ".",
        Some(name) => name,
    }
}

/// Writes an archive in which `source` is called `name`. Only a link at `source` itself is followed.
///
/// Returns the devices, FIFOs and sockets that were left out.
pub fn pack(source: &Path, name: &Path, output: impl Write) -> io::Result<Vec<PathBuf>> {
    let mut builder = Builder::new(output);
    let mut left_out = Vec::new();
    let metadata = fs::metadata(source).map_err(at(source))?;
    let mut stack = vec![(source.to_owned(), name.to_owned(), metadata)];
    while let Some((path, name, metadata)) = stack.pop() {
        let is_packed = match append(&mut builder, &path, &name, &metadata) {
            // It was deleted after its folder was listed.
            Err(error) if error.kind() == ErrorKind::NotFound && path != source => continue,
            appended => appended.map_err(at(&path))?,
        };
        if metadata.is_dir() {
            for entry in fs::read_dir(&path).map_err(at(&path))? {
                let entry = entry.map_err(at(&path))?;
                match entry.metadata() {
                    Ok(metadata) => {
                        stack.push((entry.path(), name.join(entry.file_name()), metadata))
                    }
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    Err(error) => return Err(at(&entry.path())(error)),
                }
            }
        } else if !is_packed {
            left_out.push(path);
        }
    }
    builder.into_inner()?.flush()?;
    Ok(left_out)
}

/// Returns whether `path` is a kind of file that archives carry.
fn append(
    builder: &mut Builder<impl Write>,
    path: &Path,
    name: &Path,
    metadata: &Metadata,
) -> io::Result<bool> {
    let mut header = Header::new_gnu();
    header.set_mode(metadata.mode() & 0o1777);
    header.set_mtime(metadata.mtime().max(0) as u64);
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(0);
    if metadata.is_file() {
        append_file(builder, header, path, name, metadata.len())?;
    } else if metadata.is_dir() {
        header.set_entry_type(EntryType::Directory);
        builder.append_data(&mut header, name, io::empty())?;
    } else if metadata.is_symlink() {
        append_link(builder, header, name, &fs::read_link(path)?)?;
    } else {
        // `tar` skips an empty global header, and our unpacker reports its name as left out.
        header.set_entry_type(EntryType::XGlobalHeader);
        let field = &mut header.as_old_mut().name;
        let name = name.as_os_str().as_bytes();
        let name = &name[name.len().saturating_sub(field.len())..];
        field[..name.len()].copy_from_slice(name);
        header.set_cksum();
        builder.append(&header, io::empty())?;
        return Ok(false);
    }
    Ok(true)
}

fn append_link(
    builder: &mut Builder<impl Write>,
    mut header: Header,
    name: &Path,
    target: &Path,
) -> io::Result<()> {
    header.set_entry_type(EntryType::Symlink);
    // `append_link` would tidy up a short target such as `./a//b`, but a copy must be exact.
    match header.set_link_name_literal(target.as_os_str().as_bytes()) {
        Ok(()) => builder.append_data(&mut header, name, io::empty()),
        Err(_) => {
            let target = [("linkpath", target.as_os_str().as_bytes())];
            builder.append_pax_extensions(target)?;
            builder.append_data(&mut header, name, io::empty())
        }
    }
}

fn append_file(
    builder: &mut Builder<impl Write>,
    mut header: Header,
    path: &Path,
    name: &Path,
    len: u64,
) -> io::Result<()> {
    let file = open_file(path, File::options().read(true))?;
    header.set_entry_type(EntryType::Regular);
    if len <= MAX_DOUBTED_LEN {
        let mut contents = Vec::with_capacity(len as usize + 1);
        if file.take(MAX_BUFFERED_LEN + 1).read_to_end(&mut contents)? as u64 > MAX_BUFFERED_LEN {
            return Err(io::Error::other("it is far longer than its size says"));
        }
        header.set_size(contents.len() as u64);
        return builder.append_data(&mut header, name, contents.as_slice());
    }
    header.set_size(len);
    builder.append_data(&mut header, name, ExactLen(file.take(len)))
}

/// A file that must be as long as its header says. Padding it would pass off a damaged copy as whole.
struct ExactLen(io::Take<File>);

impl Read for ExactLen {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if self.0.limit() > 0 && !buffer.is_empty() => {
                Err(io::Error::other("it shrank while it was read"))
            }
            count => Ok(count),
        }
    }
}
