//! The documents that describe an image, and the way from the first of them to its layers.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::digest::Digest;

const MAX_DOCUMENT_LEN: u64 = 16 << 20;
/// An archive's index may name an index of platforms, which names the manifest.
const MAX_INDEX_DEPTH: usize = 4;

/// Where an image's blobs are: a registry, a folder or an archive. Callers check the digests.
pub trait BlobStore {
    fn open(&self, blob: &Descriptor) -> Result<Box<dyn Read + '_>>;

    /// A registry serves manifests at another address than the rest.
    fn open_manifest(&self, blob: &Descriptor) -> Result<Box<dyn Read + '_>> {
        self.open(blob)
    }
}

/// One document's reference to a blob.
#[derive(Clone, Deserialize)]
pub struct Descriptor {
    pub digest: Digest,
    pub size: u64,
    pub platform: Option<Platform>,
    pub annotations: Option<BTreeMap<String, String>>,
}

/// What an image runs on.
#[derive(Clone, Deserialize)]
pub struct Platform {
    #[serde(default)]
    os: String,
    #[serde(default)]
    architecture: String,
    variant: Option<String>,
}

impl Platform {
    /// Some containerDisks do not say, and containerd accepts the other names.
    fn is_supported(&self) -> bool {
        matches!(&*self.os, "linux" | "")
            && matches!(&*self.architecture, "amd64" | "x86_64" | "x86-64" | "")
    }

    fn name(&self) -> String {
        format!("{}/{}", self.os, self.architecture)
    }
}

/// An index of manifests, or the manifest of one image; OCI's and Docker's are alike in this much.
#[derive(Deserialize)]
pub struct Manifest {
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

/// An image's configuration.
#[derive(Deserialize)]
pub struct Config {
    #[serde(flatten)]
    platform: Platform,
    #[serde(rename = "config")]
    pub process: Option<Process>,
    rootfs: Layers,
}

#[derive(Deserialize)]
struct Layers {
    /// The digest of each layer once it is decompressed.
    diff_ids: Vec<Digest>,
}

/// How the image's command is run. Docker ignores the case of these names, so some images are loose with it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Process {
    #[serde(alias = "entrypoint", alias = "EntryPoint")]
    entrypoint: Option<Vec<String>>,
    #[serde(alias = "cmd")]
    cmd: Option<Vec<String>>,
    #[serde(alias = "env")]
    env: Option<Vec<String>>,
    #[serde(alias = "user")]
    user: Option<String>,
    #[serde(alias = "workingDir")]
    pub working_dir: Option<String>,
}

impl Config {
    pub fn diff_ids(&self) -> &[Digest] {
        &self.rootfs.diff_ids
    }
}

/// An image whose layers have not been read yet.
pub struct Image {
    /// The digest of its configuration, which covers the contents of every layer.
    pub id: Digest,
    pub config: Config,
    pub layers: Vec<Layer>,
    pub store: Box<dyn BlobStore>,
}

/// One layer of an [`Image`].
pub struct Layer {
    pub blob: Descriptor,
    /// `docker save` records only the digest of the decompressed layer, whatever its file holds.
    pub has_own_digest: bool,
}

impl Image {
    pub fn new(config: &[u8], layers: Vec<Layer>, store: Box<dyn BlobStore>) -> Result<Self> {
        let (id, config): (_, Config) = (Digest::of(config), parse(config, "configuration")?);
        ensure!(
            config.platform.is_supported(),
            "it is for {}, and Husk runs linux/amd64",
            config.platform.name()
        );
        ensure!(
            config.diff_ids().len() == layers.len(),
            "its manifest and its configuration disagree about the number of layers"
        );
        Ok(Self {
            id,
            config,
            layers,
            store,
        })
    }

    /// Follows indexes, if `manifest` is one, to the image for this platform.
    pub fn from_manifest(mut manifest: Manifest, store: Box<dyn BlobStore>) -> Result<Self> {
        for _ in 0..MAX_INDEX_DEPTH {
            let Some(choices) = &manifest.manifests else {
                break;
            };
            let chosen = choose_platform(choices)?;
            let bytes = read_document(chosen.digest.verify(store.open_manifest(chosen)?))?;
            manifest = parse(&bytes, "manifest")?;
        }
        let (Some(config), Some(layers)) = (manifest.config, manifest.layers) else {
            bail!("it is neither an OCI image nor a Docker image of schema 2");
        };
        let config = read_document(config.digest.verify(store.open(&config)?))?;
        let layer = |blob| Layer {
            blob,
            has_own_digest: true,
        };
        Self::new(&config, layers.into_iter().map(layer).collect(), store)
    }
}

fn choose_platform(choices: &[Descriptor]) -> Result<&Descriptor> {
    let fits = |choice: &&Descriptor| choice.platform.as_ref().is_none_or(Platform::is_supported);
    // The plainest variant of amd64 runs on every processor.
    let variant = |choice: &&Descriptor| choice.platform.as_ref()?.variant.clone();
    let chosen = choices.iter().filter(fits).min_by_key(variant);
    chosen.with_context(|| {
        let platforms = choices.iter().flat_map(|choice| &choice.platform);
        let names = Vec::from_iter(platforms.map(Platform::name)).join(", ");
        format!("it has nothing for linux/amd64, only for [{names}]")
    })
}

pub fn read_document(source: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(MAX_DOCUMENT_LEN + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MAX_DOCUMENT_LEN,
        "one of its documents is over 16 MiB"
    );
    Ok(bytes)
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(bytes).with_context(|| format!("its {what} is not an image's"))
}

#[test]
fn the_spellings_that_docker_accepts_are_read() {
    let text = br#"{"architecture": "x86_64", "rootfs": {"diff_ids": []}, "config": {"EntryPoint": ["a"], "user": "b"}}"#;
    let config: Config = parse(text, "configuration").unwrap();
    assert!(config.platform.is_supported());
    let process = config.process.unwrap();
    assert_eq!(process.entrypoint.unwrap(), ["a"]);
    assert_eq!(process.user.unwrap(), "b");
}
