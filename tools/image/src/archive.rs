//! An image in local files: an OCI layout, as a folder or an archive, or what `docker save` writes.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use oci_client::Reference;
use serde::Deserialize;

use crate::digest::Digest;
use crate::oci::{self, BlobStore, Config, Descriptor, Image, Layer, Manifest};
use crate::unpack::{Compression, decompress};

/// The annotations by which an OCI layout names its images.
const NAME_ANNOTATIONS: [&str; 2] = [
    "org.opencontainers.image.ref.name",
    "io.containerd.image.name",
];

/// Files that are read by their names, and never unpacked.
pub enum Files {
    Folder(PathBuf),
    Archive {
        file: File,
        /// The offset and the size of each.
        members: HashMap<PathBuf, (u64, u64)>,
    },
}

impl Files {
    pub fn of_archive(path: &Path) -> Result<Self> {
        let mut file = File::open(path)?;
        let mut start = [0; 4];
        file.read_at(&mut start, 0)?;
        if Compression::of(&start) != Compression::None {
            let mut plain = tempfile::tempfile_in(scratch_folder())?;
            io::copy(&mut decompress(file)?, &mut plain)?;
            plain.rewind()?;
            file = plain;
        }
        let members = index(&file).context("it is not a tar archive")?;
        Ok(Self::Archive { file, members })
    }

    /// Gives the contents, and their length.
    fn read(&self, name: &str) -> Result<(Box<dyn Read + '_>, u64)> {
        match self {
            Self::Folder(folder) => {
                let file = File::open(folder.join(name));
                let file = file.with_context(|| format!("cannot read its {name}"))?;
                let size = file.metadata()?.len();
                Ok((Box::new(file), size))
            }
            Self::Archive { file, members } => {
                let found = members.get(&normalize(name.as_ref()));
                let &(offset, size) = found.with_context(|| format!("it has no {name}"))?;
                let mut file: &File = file;
                file.seek(SeekFrom::Start(offset))?;
                Ok((Box::new(file.take(size)), size))
            }
        }
    }

    fn document(&self, name: &str) -> Result<Vec<u8>> {
        oci::read_document(self.read(name)?.0)
    }
}

/// Where a compressed archive is decompressed. /tmp is often in memory.
pub fn scratch_folder() -> PathBuf {
    std::env::var_os("TMPDIR").map_or("/var/tmp".into(), PathBuf::from)
}

fn index(file: &File) -> io::Result<HashMap<PathBuf, (u64, u64)>> {
    let (mut members, mut links) = (HashMap::new(), Vec::new());
    for entry in tar::Archive::new(file).entries_with_seek()? {
        let entry = entry?;
        let path = normalize(&entry.path()?);
        match entry.link_name()? {
            Some(target) if entry.header().entry_type().is_symlink() => {
                links.push((normalize(&path.with_file_name("").join(target)), path));
            }
            Some(target) => links.push((normalize(&target), path)),
            None => drop(members.insert(path, (entry.raw_file_position(), entry.size()))),
        }
    }
    // `docker save` stores a layer once, and links to it.
    for (target, path) in links {
        if let Some(&place) = members.get(&target) {
            members.insert(path, place);
        }
    }
    Ok(members)
}

fn normalize(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => plain.push(name),
            Component::ParentDir => drop(plain.pop()),
            _ => {}
        }
    }
    plain
}

impl BlobStore for Files {
    fn open(&self, blob: &Descriptor) -> Result<Box<dyn Read + '_>> {
        Ok(self.read(&blob.digest.blob_path())?.0)
    }
}

/// Opens the image of an OCI layout that has the name `wanted`, or its only one.
pub fn open_layout(files: Files, wanted: Option<&str>) -> Result<Image> {
    let mut index: Manifest = oci::parse(&files.document("index.json")?, "index")?;
    let images = index.manifests.get_or_insert_default();
    let names = |image: &Descriptor| -> Vec<String> {
        let name = |key| image.annotations.as_ref()?.get(key).cloned();
        NAME_ANNOTATIONS.into_iter().filter_map(name).collect()
    };
    // Entries that differ only by their platform are one image, and a build tool may say the
    // platform of each of several images too.
    let mut groups: Vec<Vec<Descriptor>> = Vec::new();
    for entry in images.drain(..) {
        let is_same_image = |group: &&mut Vec<Descriptor>| {
            entry.platform.is_some() && names(&group[0]) == names(&entry)
        };
        match groups.iter_mut().find(is_same_image) {
            Some(group) => group.push(entry),
            None => groups.push(vec![entry]),
        }
    }
    *images = choose(groups, wanted, |group| names(&group[0]))?;
    Image::from_manifest(index, Box::new(files))
}

/// An entry of the `manifest.json` that `docker save` writes.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SavedImage {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Vec<String>,
}

/// The layers of a [`SavedImage`], whose files have no fixed names.
struct SavedLayers {
    files: Files,
    names: Vec<(Digest, String)>,
}

impl BlobStore for SavedLayers {
    fn open(&self, blob: &Descriptor) -> Result<Box<dyn Read + '_>> {
        let found = self.names.iter().find(|(id, _)| *id == blob.digest);
        Ok(self
            .files
            .read(&found.context("it has no such layer")?.1)?
            .0)
    }
}

/// Opens the image from `docker save` that has the name `wanted`, or the only one.
pub fn open_saved(files: Files, wanted: Option<&str>) -> Result<Image> {
    let images: Vec<SavedImage> = oci::parse(&files.document("manifest.json")?, "manifest")?;
    let image = choose(images, wanted, |it| {
        it.repo_tags.clone().unwrap_or_default()
    })?;
    let config = files.document(&image.config)?;
    let ids = oci::parse::<Config>(&config, "configuration")?;
    let names: Vec<_> = ids.diff_ids().iter().cloned().zip(image.layers).collect();
    let layer = |(digest, name): &(Digest, String)| {
        let blob = Descriptor {
            digest: digest.clone(),
            size: files.read(name)?.1,
            platform: None,
            annotations: None,
        };
        Ok(Layer {
            blob,
            has_own_digest: false,
        })
    };
    let layers = names.iter().map(layer).collect::<Result<_>>()?;
    Image::new(&config, layers, Box::new(SavedLayers { files, names }))
}

fn choose<T>(
    mut images: Vec<T>,
    wanted: Option<&str>,
    names: impl Fn(&T) -> Vec<String>,
) -> Result<T> {
    let all = Vec::from_iter(images.iter().flat_map(&names)).join(", ");
    let Some(wanted) = wanted else {
        ensure!(
            images.len() < 2,
            "it holds several images; add one of these names after a colon: {all}"
        );
        return images.pop().context("it holds no image");
    };
    let in_full = |name: &str| name.parse().map_or(name.into(), |it: Reference| it.whole());
    let is_wanted = |image: &T| names(image).iter().any(|it| in_full(it) == in_full(wanted));
    match images.into_iter().find(is_wanted) {
        Some(image) => Ok(image),
        None => bail!("it has no image named {wanted}, only [{all}]"),
    }
}
