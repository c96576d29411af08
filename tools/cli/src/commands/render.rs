//! `husk render`, and the `husk stage` that rendered pods call.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use manifest::{
    DEFAULT_IMAGE, MAX_SIZE, MachineVersion, Manifest, ManifestError, NAMESPACE_VARIABLE,
    ReadOptions, RenderOptions, Source, VmDefinition,
};

use crate::{stdio, terminal};

const EXAMPLES: &str = "\
Examples:
  husk render vm.yaml | kubectl apply -f -
  kubectl get pvc -o yaml | husk render --reference - vms/ | kubectl apply -f -";

/// The arguments of `husk render`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Options {
    /// KubeVirt manifests in YAML or JSON, folders of them, or - for standard input
    #[arg(required = true, value_name = "MANIFEST")]
    manifests: Vec<PathBuf>,
    /// Objects that the cluster has already, such as claims: they are consulted, and not printed
    #[arg(long = "reference", value_name = "PATH")]
    references: Vec<PathBuf>,
    /// The namespace of the objects that name none
    #[arg(long, short)]
    namespace: Option<String>,
    /// Husk's own image
    #[arg(long, env = "HUSK_IMAGE", default_value = DEFAULT_IMAGE)]
    image: String,
    /// A claim that is a block device, if the manifest does not show that
    #[arg(long = "block-claim", value_name = "NAME")]
    block_claims: Vec<String>,
    /// Mount containerDisks instead of copying them; the container runtime must support it
    #[arg(long)]
    image_volumes: bool,
    /// Leave the pod's user to the cluster, as OpenShift requires
    #[arg(long)]
    any_user: bool,
    /// 1 keeps the interface names, UUID and instance id that Husk's first release gave [default: 2]
    #[arg(long, value_name = "N")]
    machine_version: Option<MachineVersion>,
}

pub fn run(options: Options) -> Result<()> {
    let mut sources = Vec::new();
    for (paths, is_reference) in [(&options.manifests, false), (&options.references, true)] {
        for path in paths {
            let files =
                files_at(path).with_context(|| format!("cannot read {}", path.display()))?;
            ensure!(
                !files.is_empty(),
                "{} has no .yaml, .yml or .json file",
                path.display()
            );
            for file in files {
                sources.push(Source {
                    is_reference,
                    ..load(&file)?
                });
            }
        }
    }
    let read_options = ReadOptions {
        namespace: options.namespace,
        machine_version: options.machine_version,
        block_claims: options.block_claims,
    };
    let name = match &sources[..] {
        [only] => &only.name,
        _ => "the manifests",
    };
    let manifest = report(Manifest::read_all(&sources, &read_options), name)?;
    let objects = manifest.render(&RenderOptions {
        image: options.image,
        image_volumes: options.image_volumes,
        any_user: options.any_user,
    })?;
    Ok(terminal::print(objects)?)
}

/// Reads the one VM of a manifest, and shows its notes.
pub fn read_machine(path: &Path) -> Result<VmDefinition> {
    let Source { name, bytes, .. } = load(path)?;
    let namespace = std::env::var(NAMESPACE_VARIABLE).ok();
    let manifest = report(Manifest::read_to_run(&bytes, namespace.as_deref()), &name)?;
    let machines: Vec<_> = manifest.machines().collect();
    let [machine] = machines[..] else {
        bail!(
            "{name} holds {} VMs, and `husk run` runs one",
            machines.len()
        );
    };
    Ok(machine.clone())
}

fn report(read: Result<Manifest, ManifestError>, name: &str) -> Result<Manifest> {
    let manifest = read.map_err(|refusal| anyhow!("cannot use {name}:\n{refusal}"))?;
    for note in manifest.notes() {
        log::info!("note: {note}");
    }
    Ok(manifest)
}

/// The path itself, or a folder's manifests in order. As for `kubectl`, its folders are left out.
fn files_at(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files = Vec::new();
    for entry in fs::read_dir(path)? {
        let file = entry?.path();
        let extension = file.extension().unwrap_or_default();
        // That one is for kustomize, and no cluster takes it.
        if ["yaml", "yml", "json"]
            .iter()
            .any(|known| extension == *known)
            && file.file_stem() != Some("kustomization".as_ref())
            && !file.is_dir()
        {
            files.push(file);
        }
    }
    files.sort();
    Ok(files)
}

fn load(path: &Path) -> Result<Source> {
    let is_input = path == Path::new("-");
    let name = match is_input {
        true => "standard input".into(),
        false => path.display().to_string(),
    };
    let mut bytes = Vec::new();
    let mut read = || {
        let source: Box<dyn Read> = match is_input {
            true => Box::new(stdio::STDIN),
            false => Box::new(File::open(path)?),
        };
        source.take(MAX_SIZE as u64 + 1).read_to_end(&mut bytes)
    };
    read().with_context(|| format!("cannot read the manifest {name}"))?;
    Ok(Source {
        name,
        bytes,
        is_reference: false,
    })
}

/// The arguments of `husk stage`.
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
