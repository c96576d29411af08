//! The processor that a guest is shown, so that it can move between unlike hosts.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use spec::{CpuConfig, CpuConfigSource, VmConfig};

use crate::locate;

/// A processor with fewer features than the host's.
#[derive(Clone)]
pub enum CpuModel {
    /// One of `spec::CPU_MODELS`, or of Firecracker's static templates.
    Named(String),
    Template(CpuConfig),
}

impl CpuModel {
    /// Reads the value of `--cpu-model`, which is a name or a file.
    pub fn parse(text: &str) -> Result<Self, String> {
        if spec::CPU_MODELS.contains(&text) || spec::STATIC_CPU_TEMPLATES.contains(&text) {
            return Ok(Self::Named(text.into()));
        }
        if !Path::new(text).exists() {
            let names = spec::CPU_MODELS.join(", ");
            return Err(format!(
                "it is none of {names}, nor a file from `husk cpu-baseline`"
            ));
        }
        (read(text.as_ref()).map(Self::Template)).map_err(|error| format!("{error:#}"))
    }

    pub(crate) fn apply(&self, config: &mut VmConfig) {
        match self.clone() {
            Self::Named(name) => config.machine.cpu_template = Some(name),
            Self::Template(template) => config.cpu_config = Some(CpuConfigSource::Inline(template)),
        }
    }
}

/// Reads a custom CPU template.
pub fn read(path: &Path) -> Result<CpuConfig> {
    let parse = || anyhow::Ok(spec::parse(&fs::read(path)?)?);
    parse().with_context(|| format!("cannot use {}", path.display()))
}

/// A template that hides all that this host lacks.
pub fn of_this_host() -> Result<CpuConfig> {
    let output = Command::new(locate::program("husk-vmm")?)
        .arg("--describe-cpu")
        .output()?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(spec::parse(&output.stdout)?)
}

/// A template that hides whatever any of `templates` does.
pub fn baseline(templates: Vec<CpuConfig>) -> CpuConfig {
    fn add_new<T: PartialEq>(all: &mut Vec<T>, more: Vec<T>) {
        for item in more {
            if !all.contains(&item) {
                all.push(item);
            }
        }
    }
    // Modifiers apply one after another, and each of these only takes away.
    let mut all = CpuConfig::default();
    for template in templates {
        add_new(&mut all.kvm_capabilities, template.kvm_capabilities);
        add_new(&mut all.cpuid_modifiers, template.cpuid_modifiers);
        add_new(&mut all.msr_modifiers, template.msr_modifiers);
    }
    all
}
