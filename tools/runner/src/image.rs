//! The plan for a VM that runs an OCI image. `husk-image` makes the image's disk.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use launcher::{Binding, NetworkRequest};
use serde::Deserialize;
use spec::DiskFormat;

use crate::disk::{self, Disk, DiskSource, WriteMode};
use crate::exec::ProcessDefaults;
use crate::locate;
use crate::plan::{Boot, Plan};

/// `husk-image` has failed, and has said why on standard error.
#[derive(Debug)]
pub struct AlreadyReported;

impl std::fmt::Display for AlreadyReported {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("there is no image to run")
    }
}

impl std::error::Error for AlreadyReported {}

/// An image in the cache, as `husk-image` describes it.
#[derive(Deserialize)]
pub struct Image {
    #[serde(skip)]
    reference: String,
    disk: PathBuf,
    #[serde(flatten)]
    kind: Kind,
    process: Process,
}

#[derive(Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
enum Kind {
    Root {
        disk_bytes: u64,
    },
    /// A containerDisk.
    Raw,
    Qcow2,
}

/// The part of the image's configuration that says what to run.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Process {
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
}

impl Image {
    /// Gets the image into the cache. `policy` is `missing`, `always` or `never`.
    pub fn resolve(reference: &str, policy: &str, is_quiet: bool) -> Result<Self> {
        let output = Command::new(locate::program("husk-image")?)
            .args(is_quiet.then_some("--quiet"))
            .args(["resolve", "--", policy, reference])
            .stderr(Stdio::inherit())
            .output()
            .context("cannot run husk-image")?;
        ensure!(output.status.code() != Some(1), AlreadyReported);
        ensure!(
            output.status.success(),
            "husk-image has died ({})",
            output.status
        );
        let image = serde_json::from_slice(&output.stdout)
            .context("husk-image's answer makes no sense; is it of another version of Husk?")?;
        Ok(Self {
            reference: reference.into(),
            ..image
        })
    }

    /// Whether it holds a whole machine's disk, which boots by itself, and not a root.
    pub fn is_container_disk(&self) -> bool {
        !matches!(self.kind, Kind::Root { .. })
    }

    /// What to run, by Docker's rules: `arguments` replace the image's command, and `entrypoint`
    /// replaces both its entry point and its command.
    pub fn command(
        &self,
        entrypoint: Option<String>,
        arguments: Vec<String>,
    ) -> Result<Vec<String>> {
        let own = |words: &Option<Vec<String>>| words.clone().unwrap_or_default();
        let (mut words, default) = match entrypoint {
            Some(program) => (vec![program], Vec::new()),
            None if self.is_container_disk() => return Ok(arguments),
            None => (own(&self.process.entrypoint), own(&self.process.cmd)),
        };
        words.retain(|word| !word.is_empty());
        words.extend(if arguments.is_empty() {
            default
        } else {
            arguments
        });
        ensure!(
            !words.is_empty(),
            "{} has no command of its own; give one after --",
            self.reference
        );
        Ok(words)
    }

    /// `boot` must be a kernel with [`Root::Image`](crate::plan::Root), but for a containerDisk.
    pub fn plan(&self, boot: Boot) -> Plan {
        let (format, size) = match self.kind {
            Kind::Root { disk_bytes } => (DiskFormat::Raw, Some(disk_bytes)),
            Kind::Raw => (DiskFormat::Raw, None),
            Kind::Qcow2 => (DiskFormat::Qcow2, None),
        };
        let source = DiskSource::Images(vec![disk::Image::new(&self.disk, Some(format))]);
        let mut plan = Plan::new(boot);
        plan.disks.push(Disk {
            size,
            ..Disk::new(source, WriteMode::Ephemeral)
        });
        plan.named_after = Some(short_name(&self.reference).into());
        plan.networks = Some(vec![NetworkRequest::new(Binding::User)]);
        if !self.is_container_disk() {
            plan.process = self.process.defaults();
        }
        plan
    }
}

impl Process {
    fn defaults(&self) -> ProcessDefaults {
        let variables = self
            .env
            .iter()
            .flatten()
            .filter_map(|it| it.split_once('='));
        let given = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
        ProcessDefaults {
            env: (variables.map(|(name, value)| (name.into(), value.into()))).collect(),
            user: given(&self.user),
            working_dir: given(&self.working_dir),
        }
    }
}

/// `debian` of `docker.io/library/debian:12`, and `app.tar` of `oci-archive:app.tar`.
fn short_name(reference: &str) -> &str {
    let transports = ["oci:", "oci-archive:", "docker-archive:"];
    let path = transports.iter().find_map(|it| reference.strip_prefix(it));
    let mut names = path.unwrap_or(reference).rsplit('/');
    let last = names.find(|name| !name.is_empty()).unwrap_or_default();
    last.split([':', '@']).next().unwrap_or_default()
}
