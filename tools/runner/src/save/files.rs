//! Saves a VM's files in a snapshot: each is copied, merged with others, or only referred to.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Seek, SeekFrom};

use anyhow::{Context, Result, ensure};
use spec::{BackingImage, DiskFormat, Drive};

use super::draft::Draft;
use super::frozen::FrozenFiles;
use super::sparse;
use crate::disk::merge::{Overlay, merge};
use crate::inventory::{FileInfo, Inventory, file_names, firmware_names};
use crate::snapshot::{FileEntry, FileLocation, FileStamp, SnapshotIndex, VERSION};

/// Saves the files in `draft`, which has those that are `frozen` already, and describes them all.
///
/// `report` is given a file's name, how many of its bytes are done, and of how many. Its error ends
/// the work.
pub fn save(
    inventory: Inventory,
    frozen: FrozenFiles,
    draft: &mut Draft,
    mut report: impl FnMut(&str, u64, u64) -> Result<()>,
) -> Result<SnapshotIndex> {
    let Inventory {
        mut run_config,
        mut files,
    } = inventory;
    // The VMM was lent both kinds of firmware, and has chosen one.
    let (used, firmware) = (
        file_names(&run_config.config),
        firmware_names(&run_config.config),
    );
    files.retain(|(info, _)| used.contains(&&*info.name));
    // A file that has been deleted or replaced since the start is copied instead. So is firmware,
    // which the next upgrade of its package will replace.
    for (FileInfo { name, origin }, _) in &mut files {
        origin.take_if(|(path, stamp)| {
            firmware.contains(&name.as_str())
                || !File::open(path).is_ok_and(|file| FileStamp::of(&file).ok() == Some(*stamp))
        });
    }
    // The guest may be writing the originals again.
    let mut parts = BTreeMap::new();
    for copy in frozen.0 {
        if let Some((_, file)) = files.iter_mut().find(|(info, _)| info.name == copy.name) {
            *file = copy.file;
        }
        parts.insert(copy.name, copy.part);
    }
    let mut writer = Writer {
        draft,
        report: &mut report,
        entries: Vec::new(),
    };
    for drive in run_config
        .config
        .drives
        .iter_mut()
        .filter(|drive| !drive.read_only())
    {
        let merged = writer.merge_overlays(drive, &files)?;
        files.retain(|(info, _)| !merged.contains(&info.name));
        for part in merged.iter().filter_map(|name| parts.get(name)) {
            writer.draft.remove(part)?;
        }
        // A clone adds one more layer. A snapshot that cannot start must not replace one that can.
        ensure!(
            drive.backing.len() < spec::limits::BACKING_IMAGES,
            "{} has too many backing images for a clone; `qemu-img convert` merges them",
            drive.drive_id
        );
    }
    for (FileInfo { name, origin }, source) in files {
        match origin {
            Some((path, stamp)) => writer.entries.push(FileEntry {
                name,
                location: FileLocation::Outside { path, stamp },
            }),
            None if let Some(part) = parts.get(&name) => writer.add_entry(&name, part),
            None => writer.write(&name, |target, report| {
                sparse::copy(&source, target, report)
            })?,
        }
    }
    Ok(SnapshotIndex {
        version: VERSION,
        run_config,
        files: writer.entries,
    })
}

/// Adds files to a draft, and keeps their entries for its index.
struct Writer<'a> {
    draft: &'a mut Draft,
    report: &'a mut dyn FnMut(&str, u64, u64) -> Result<()>,
    entries: Vec<FileEntry>,
}

impl Writer<'_> {
    /// Saves the top overlays of `drive` as one image, and takes all but the first out of its
    /// chain.
    ///
    /// Gives the names of the files that this has saved: none, if there was nothing to merge.
    fn merge_overlays(
        &mut self,
        drive: &mut Drive,
        files: &[(FileInfo, File)],
    ) -> Result<Vec<String>> {
        let overlays = mergeable_overlays(drive, files)?;
        if overlays.len() < 2 {
            return Ok(Vec::new());
        }
        let top = drive.path_on_host.clone().unwrap_or_default();
        let lower = drive.backing.drain(..overlays.len() - 1);
        let mut names: Vec<_> = lower.map(|image| image.path).collect();
        let backing = drive.backing.first().map(|image| image.format);
        self.write(&top, |target, report| {
            merge(&overlays, backing, target, report)
        })?;
        names.push(top);
        Ok(names)
    }

    /// Adds the file `name`. `fill` writes it, and reports how many bytes of how many are done.
    fn write(
        &mut self,
        name: &str,
        fill: impl FnOnce(&File, &mut dyn FnMut(u64, u64) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        let (part, target) = self.draft.create_numbered()?;
        let report = |done, total| (self.report)(name, done, total);
        fill(&target, &mut sparse::syncing(&target, report))?;
        self.add_entry(name, &part);
        Ok(())
    }

    fn add_entry(&mut self, name: &str, part: &str) {
        self.entries.push(FileEntry {
            name: name.into(),
            location: FileLocation::Inside { file: part.into() },
        });
    }
}

/// The layers at the top of `drive` that would each be copied, and can be merged into one instead.
fn mergeable_overlays<'a>(
    drive: &Drive,
    files: &'a [(FileInfo, File)],
) -> Result<Vec<Overlay<'a>>> {
    let top = BackingImage {
        path: drive.path_on_host.clone().unwrap_or_default(),
        format: drive.format,
        data_file: drive.data_file.clone(),
    };
    let (mut candidates, mut sizes) = (Vec::new(), Vec::new());
    for layer in std::iter::once(&top).chain(&drive.backing) {
        let found = files.iter().find(|(info, _)| info.name == layer.path);
        let (info, file) = found.with_context(|| format!("the VM has no file {}", layer.path))?;
        let is_qcow2 = layer.format == DiskFormat::Qcow2;
        sizes.push(match is_qcow2 {
            true => qcow2::Header::read(file)?.size(),
            false => (&*file).seek(SeekFrom::End(0))?,
        });
        if !is_qcow2 || info.origin.is_some() {
            break;
        }
        candidates.push(file);
    }
    // A layer that is smaller than the one under it hides that one's end, which a merge would show.
    if candidates.len() < 2 || !sizes.is_sorted_by(|upper, lower| upper >= lower) {
        return Ok(Vec::new());
    }
    candidates
        .into_iter()
        .map_while(|file| Overlay::read(file).transpose())
        .collect()
}
