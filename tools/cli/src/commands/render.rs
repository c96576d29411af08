//! `husk render`, and the `husk stage` that rendered pods call.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use manifest::{DEFAULT_IMAGE, MAX_SIZE, Manifest, RenderOptions};

use crate::{stdio, terminal};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  husk render vm.yaml | kubectl apply -f -")]
pub struct Options {
    /// A KubeVirt manifest in YAML or JSON, or - for standard input
    manifest: PathBuf,
    /// Husk's own image
    #[arg(long, env = "HUSK_IMAGE", default_value = DEFAULT_IMAGE)]
    image: String,
    /// A claim that is a block device, if the manifest does not show that
    #[arg(long = "block-claim", value_name = "NAME")]
    block_claims: Vec<String>,
    /// Mount containerDisks instead of copying them; the container runtime must support it
    #[arg(long)]
    image_volumes: bool,
}

pub fn run(
    Options {
        manifest,
        image,
        block_claims,
        image_volumes,
    }: Options,
) -> Result<()> {
    let objects = read(&manifest)?.render(&RenderOptions {
        image,
        block_claims,
        image_volumes,
    })?;
    Ok(terminal::print(objects)?)
}

/// Reads a manifest, and shows its notes.
pub fn read(path: &Path) -> Result<Manifest> {
    let is_input = path == Path::new("-");
    let name = if is_input {
        "standard input".into()
    } else {
        path.to_string_lossy()
    };
    let load = || {
        let source: Box<dyn Read> = if is_input {
            Box::new(stdio::INPUT)
        } else {
            Box::new(File::open(path)?)
        };
        let mut bytes = Vec::new();
        source
            .take(MAX_SIZE as u64 + 1)
            .read_to_end(&mut bytes)
            .map(|_| bytes)
    };
    let bytes = load().with_context(|| format!("cannot read the manifest {name}"))?;
    let manifest =
        Manifest::read(&bytes).map_err(|refusal| anyhow!("cannot use {name}:\n{refusal}"))?;
    for note in manifest.notes() {
        terminal::say(format_args!("note: {note}"));
    }
    Ok(manifest)
}

#[derive(clap::Args)]
pub struct Stage {
    #[arg(long, value_name = "DIR")]
    into: PathBuf,
    #[arg(required = true)]
    paths: Vec<PathBuf>,
}

pub fn stage(Stage { into, paths }: &Stage) -> Result<()> {
    Ok(paths
        .iter()
        .try_for_each(|path| manifest::stage(path, into))?)
}
