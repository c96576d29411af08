//! Small ISO 9660 file systems, for seeds and config volumes.

use std::collections::BTreeMap;
use std::fs::File;

use anyhow::{Context, Result};
use hadris_iso::read::PathSeparator;
use hadris_iso::write::options::{CreationFeatures, IsoFormatOptions};
use hadris_iso::write::{InputEntry, InputTree, IsoImageWriter};
use rustix::fs::{MemfdFlags, memfd_create};

const BLOCK_LEN: u64 = 2048;
/// Programs that look for a file system read ahead, and some give up on a very small disc.
const PADDING: u64 = 150 * BLOCK_LEN;

/// Makes a file system of `files`, which are by their paths. It has their real names both as Rock
/// Ridge and as Joliet, and lives in memory, so the secrets on it reach no disk of the host's.
pub fn image(label: &str, files: &BTreeMap<String, Vec<u8>>) -> Result<File> {
    let options = IsoFormatOptions {
        volume_name: label.into(),
        system_id: None,
        volume_set_id: None,
        publisher_id: None,
        preparer_id: None,
        application_id: None,
        sector_size: BLOCK_LEN as usize,
        path_separator: PathSeparator::ForwardSlash,
        features: CreationFeatures::extensions(),
        // cloud-init looks for labels in lower case, which the standard does not allow.
        strict_charset: false,
    };
    let files = files.iter().map(|(path, content)| (&**path, &**content));
    let tree = InputTree::new(PathSeparator::ForwardSlash, entries(files.collect()));
    let mut image = File::from(memfd_create("seed", MemfdFlags::CLOEXEC)?);
    IsoImageWriter::create(&mut image, tree, options)
        .with_context(|| format!("cannot make the disc {label}"))?;
    image.set_len(image.metadata()?.len().next_multiple_of(BLOCK_LEN) + PADDING)?;
    Ok(image)
}

/// The entries of the folder that the paths start from.
fn entries(files: Vec<(&str, &[u8])>) -> Vec<InputEntry> {
    let (mut found, mut folders) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for (path, content) in files {
        match path.split_once('/') {
            Some((folder, rest)) => folders.entry(folder).or_default().push((rest, content)),
            None => found.push(InputEntry::file(path, content)),
        }
    }
    let folder = |(name, files)| InputEntry::directory(name, entries(files));
    found.extend(folders.into_iter().map(folder));
    found
}

#[cfg(test)]
mod tests {
    use std::io::{self, Seek};
    use std::process::Command;

    use super::*;

    #[test]
    fn xorriso_finds_every_file_under_its_own_name() {
        let names = [
            "key",
            "KEY",
            ".hidden",
            "a.b.c",
            "naïve name",
            "x/y/z/deep",
            "x/other",
        ];
        let mut names = Vec::from(names.map(String::from));
        // The longest keys of a ConfigMap, which differ only at their ends.
        names.extend(["1", "2"].map(|end| "k".repeat(252) + end));
        names.extend((0..200).map(|number| format!("a-common-prefix-{number}.conf")));
        let mut files = BTreeMap::from_iter(names.into_iter().map(|it| (it.clone(), it.into())));
        files.extend([
            ("empty".into(), Vec::new()),
            ("large".into(), vec![7; 3 << 20]),
        ]);

        let folder = tempfile::tempdir().unwrap();
        let mut made = image("config-2", &files).unwrap();
        made.rewind().unwrap();
        io::copy(
            &mut made,
            &mut File::create(folder.path().join("iso")).unwrap(),
        )
        .unwrap();
        let output = Command::new("xorriso")
            .args("-osirrox on:auto_chmod_on -indev iso -extract / out".split(' '))
            .current_dir(&folder)
            .output()
            .expect("this test needs xorriso");
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success() && said.contains("'config-2'"),
            "{said}"
        );
        for (name, content) in files {
            let found = std::fs::read(folder.path().join("out").join(&name));
            assert!(found.is_ok_and(|found| found == content), "{name}");
        }
    }
}
