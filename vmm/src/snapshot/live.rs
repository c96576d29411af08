//! Saves a machine while it runs, so that it need only be paused for what it has written last.

use std::ops::Range;

use devices::disk::{Disk, HostFile};
use spec::{LiveSnapshot, VmConfig};

use super::memory_file;
use super::save::Files;
use crate::error::{Context, Result, ensure};
use crate::host::{Access, HostResources};
use crate::machine::Machine;
use crate::memory::Memory;
use crate::precopy::{self, FileChange, FileCopies, Precopy, Sink};
use crate::progress::Progress;

/// A snapshot that is written in rounds.
pub struct LiveSave {
    precopy: Precopy,
    sink: FileSink,
    files: Files,
}

impl LiveSave {
    /// The machine must log its writes from now until `finish` has returned.
    pub fn prepare(
        machine: &Machine,
        config: &VmConfig,
        host: &HostResources,
        request: &LiveSnapshot,
    ) -> Result<Self> {
        precopy::ensure_writes_are_logged(config)?;
        let (mut precopy, mut copies) = (Precopy::new(machine, host), FileCopies::default());
        let images = machine.images(config);
        for spec::ImageCopy { path, copy_path } in &request.image_copies {
            let image = images.iter().find(|image| image.path == *path);
            precopy.add(image.context(format_args!("no drive has the file {path:?}"))?);
            let file = host.open(copy_path, Access::ReadWrite)?;
            ensure!(file.metadata()?.len() == 0, "{copy_path:?} is not empty");
            copies.add(copy_path, file)?;
        }
        let files = Files::open(host, &request.mem_file_path, &request.snapshot_path, false)?;
        memory_file::allocate(&machine.memory, &files.memory.file)?;
        let sink = FileSink {
            name: files.memory.target.clone(),
            memory_file: HostFile::new(files.memory.file.try_clone()?, true, false)?,
            copies,
        };
        Ok(Self {
            precopy,
            sink,
            files,
        })
    }

    /// Copies until another round would not shorten the pause.
    pub fn precopy(&mut self, progress: &Progress) -> Result<()> {
        self.precopy.converge(&mut self.sink, progress, |_| true)
    }

    /// Copies the rest from the paused machine, whose `state` is given.
    pub fn finish(mut self, state: &[u8], progress: &Progress) -> Result<()> {
        self.precopy.finish(&mut self.sink, progress)?;
        self.sink.copies.sync()?;
        self.files.commit(state, progress)?;
        self.precopy.dirty.mark_saved();
        Ok(())
    }
}

/// The files that the rounds write.
struct FileSink {
    name: String,
    memory_file: HostFile,
    copies: FileCopies,
}

impl FileSink {
    fn write(&self, memory: &Memory, addresses: &Range<u64>, is_zero: bool) -> Result<()> {
        let (source, mut done) = (memory.buffers(std::slice::from_ref(addresses), false)?, 0);
        for (_, part, region_offset) in memory_file::locate(memory, addresses.clone()) {
            let (offset, len) = (region_offset + part.start as u64, part.len());
            match is_zero {
                true => self.memory_file.write_zeroes(offset, len as u64, true),
                false => (self.memory_file).write(offset, &source.slice(done..done + len)),
            }
            .context(format_args!("cannot write {:?}", self.name))?;
            done += len;
        }
        Ok(())
    }
}

impl Sink for FileSink {
    fn pages(&mut self, memory: &Memory, data: &[Range<u64>], zeroes: &[Range<u64>]) -> Result<()> {
        data.iter()
            .try_for_each(|it| self.write(memory, it, false))?;
        zeroes
            .iter()
            .try_for_each(|it| self.write(memory, it, true))
    }

    fn file(&mut self, index: usize, change: FileChange, data: &mut [u8]) -> Result<()> {
        self.copies.apply(index, change, data)
    }

    fn sync(&mut self) -> Result<()> {
        let flushed = self.memory_file.flush();
        flushed.context(format_args!("cannot write {:?}", self.name))?;
        self.copies.sync()
    }
}
