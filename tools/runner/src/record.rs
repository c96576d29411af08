//! What a detached VM leaves behind: the end of its output, and its exit status.
//!
//! A record is a folder. Its `status` file is locked for as long as the VM's `husk run` lives, and
//! gets the exit status just before that ends. The output is in the agent's frames, in numbered
//! files of which the last two are kept.

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufReader, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use protocol::frame::Frame;

use crate::registry;

const STATUS_FILE: &str = "status";
const SEGMENT_PREFIX: &str = "output-";
/// The runtime folder is usually in memory.
const SEGMENT_LEN: u64 = 2 << 20;
const FOLLOW_INTERVAL: Duration = Duration::from_millis(50);
/// A `husk run` that left no status was killed, and this is how a shell reports that.
const KILLED_STATUS: u8 = 137;

/// The record of one VM, which may still be running.
pub struct Record {
    pub name: String,
    folder: PathBuf,
    status: File,
}

/// The records of this user's VMs, sorted by name.
pub fn list() -> Result<Vec<Record>> {
    let entries = fs::read_dir(registry::records_folder()?)
        .into_iter()
        .flatten();
    let names = entries
        .flatten()
        .filter_map(|it| it.file_name().into_string().ok());
    let names = names.filter(|name| spec::validate_id(name).is_ok());
    let mut records = Vec::from_iter(names.filter_map(|name| Record::open(&name).ok()?));
    records.sort_by(|first, second| first.name.cmp(&second.name));
    Ok(records)
}

impl Record {
    pub fn open(name: &str) -> Result<Option<Self>> {
        Self::open_in(&registry::records_folder()?, name)
    }

    fn open_in(records: &Path, name: &str) -> Result<Option<Self>> {
        let folder = records.join(name);
        let status = match File::open(folder.join(STATUS_FILE)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            status => status.with_context(|| format!("cannot read {}", folder.display()))?,
        };
        Ok(Some(Self {
            name: name.into(),
            folder,
            status,
        }))
    }

    /// Gives `None` while the VM's `husk run` is alive.
    pub fn exit_status(&self) -> Option<u8> {
        self.status.try_lock_shared().ok()?;
        self.wait().ok()
    }

    /// Waits for the VM to end, and gives its exit status.
    pub fn wait(&self) -> io::Result<u8> {
        self.status.lock_shared()?;
        (&self.status).rewind()?;
        let text = io::read_to_string(&self.status)?;
        Ok(text.trim().parse().unwrap_or(KILLED_STATUS))
    }

    /// Waits for the VM to end, and removes the record.
    pub fn remove(self) -> io::Result<()> {
        self.wait()?;
        fs::remove_dir_all(&self.folder)
    }

    /// Passes each piece of output to `show`. With `follows`, it goes on until the VM has ended.
    pub fn read_output(
        &self,
        follows: bool,
        mut show: impl FnMut(Frame) -> io::Result<()>,
    ) -> io::Result<()> {
        let (mut number, mut reader) = (None, None::<BufReader<File>>);
        loop {
            // These come first: once either is so, the file at hand is complete.
            let is_over = !follows || self.exit_status().is_some();
            let next = self.segments().into_iter().find(|it| Some(*it) > number);
            if let Some(reader) = &mut reader {
                show_whole_frames(reader, &mut show)?;
            }
            match next {
                Some(next) => {
                    let file = File::open(segment_path(&self.folder, next)).ok();
                    (number, reader) = (Some(next), file.map(BufReader::new));
                }
                None if is_over => return Ok(()),
                None => std::thread::sleep(FOLLOW_INTERVAL),
            }
        }
    }

    fn segments(&self) -> Vec<u64> {
        let number = |entry: fs::DirEntry| {
            let name = entry.file_name().into_string().ok()?;
            name.strip_prefix(SEGMENT_PREFIX)?.parse().ok()
        };
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let mut numbers = Vec::from_iter(entries.filter_map(number));
        numbers.sort_unstable();
        numbers
    }
}

/// Leaves `reader` before a frame that has not all been written yet.
fn show_whole_frames(
    reader: &mut BufReader<File>,
    show: &mut impl FnMut(Frame) -> io::Result<()>,
) -> io::Result<()> {
    let mut position = reader.stream_position()?;
    loop {
        let mut counted = reader.by_ref().take(u64::MAX);
        match Frame::read_from(&mut counted) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => break,
            frame => show(frame?)?,
        }
        position += u64::MAX - counted.limit();
    }
    reader.seek(SeekFrom::Start(position)).map(drop)
}

fn segment_path(folder: &Path, number: u64) -> PathBuf {
    folder.join(format!("{SEGMENT_PREFIX}{number}"))
}

/// The side of a [`Record`] that the VM's `husk run` has.
pub struct Recorder {
    folder: PathBuf,
    status: File,
    segment: File,
    number: u64,
    written: u64,
}

impl Recorder {
    /// The caller must own the name.
    pub fn create(name: &str) -> Result<Self> {
        Self::create_in(&registry::records_folder()?, name)
    }

    fn create_in(records: &Path, name: &str) -> Result<Self> {
        let create = || -> io::Result<_> {
            (DirBuilder::new().recursive(true).mode(0o700)).create(records)?;
            // It gets its name last, so that no reader finds it unlocked and takes it for ended.
            let draft = tempfile::tempdir_in(records)?;
            let recorder = Self {
                folder: records.join(name),
                status: File::create(draft.path().join(STATUS_FILE))?,
                segment: File::create(segment_path(draft.path(), 0))?,
                number: 0,
                written: 0,
            };
            recorder.status.lock()?;
            fs::rename(&draft, &recorder.folder)?;
            Ok(recorder)
        };
        create().with_context(|| format!("cannot keep a record in {}", records.display()))
    }

    /// Output that finds no room is lost, which is better than a VM that stalls.
    pub fn append(&mut self, frame: &Frame) {
        let mut bytes = Vec::new();
        let written = (frame.write_to(&mut bytes)).and_then(|()| self.segment.write_all(&bytes));
        self.written += bytes.len() as u64;
        // No frame may follow half of one.
        if written.is_err() || self.written >= SEGMENT_LEN {
            self.start_segment();
        }
    }

    fn start_segment(&mut self) {
        if let Some(oldest) = self.number.checked_sub(1) {
            let _ = fs::remove_file(segment_path(&self.folder, oldest));
        }
        if let Ok(segment) = File::create(segment_path(&self.folder, self.number + 1)) {
            (self.segment, self.number, self.written) = (segment, self.number + 1, 0);
        }
    }

    /// Readers see the status once this is dropped.
    pub fn finish(&mut self, status: u8) {
        let _ = writeln!(self.status, "{status}");
    }
}

#[test]
fn only_the_end_of_long_output_is_kept() {
    let records = tempfile::tempdir().unwrap();
    let mut recorder = Recorder::create_in(records.path(), "vm").unwrap();
    let frames = Vec::from_iter((0..200).map(|number| Frame::Output(vec![number; 50_000])));
    frames.iter().for_each(|frame| recorder.append(frame));
    let record = Record::open_in(records.path(), "vm").unwrap().unwrap();
    assert_eq!(record.exit_status(), None);
    recorder.finish(7);
    drop(recorder);

    let mut kept = Vec::new();
    let keep = |frame| {
        kept.push(frame);
        Ok(())
    };
    record.read_output(true, keep).unwrap();
    assert!(frames.ends_with(&kept));
    assert!((SEGMENT_LEN..=2 * SEGMENT_LEN).contains(&(kept.len() as u64 * 50_000)));
    assert_eq!(record.exit_status(), Some(7));
}
