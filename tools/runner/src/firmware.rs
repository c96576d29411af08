//! Finds the firmware that a plan asks for.
//!
//! Distributions describe their builds of OVMF in QEMU's firmware descriptors, which say where the
//! files are and what each build can do. libvirt reads the same files.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use rustix::fs::OFlags;
use serde::Deserialize;
use spec::{BootSource, Uefi};

use crate::locate;
use crate::passed_fds::{self, PassedFds};

/// A descriptor hides one of the same name in an earlier folder. The first is that of Husk's own
/// package, beside the programs.
const DESCRIPTOR_FOLDERS: [&str; 3] = [
    "../share/husk/firmware",
    "/usr/share/qemu/firmware",
    "/etc/qemu/firmware",
];

/// SeaBIOS is never larger, and OVMF always is.
const MAX_BIOS_LEN: u64 = 256 << 10;

/// The firmware that the user wants.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Firmware {
    /// None for a kernel. For drives a BIOS, unless they boot only by UEFI.
    #[default]
    Auto,
    Bios,
    Uefi,
    /// With Secure Boot on, and Microsoft's keys.
    UefiSecure,
    /// An image of SeaBIOS or of OVMF.
    File(PathBuf),
}

#[derive(Deserialize)]
struct Descriptor {
    #[serde(rename = "interface-types")]
    interfaces: Vec<String>,
    mapping: Mapping,
    targets: Vec<Target>,
    features: Vec<String>,
}

#[derive(Deserialize)]
struct Mapping {
    executable: FlashFile,
    #[serde(rename = "nvram-template")]
    template: FlashFile,
}

#[derive(Deserialize)]
struct FlashFile {
    filename: PathBuf,
    format: String,
}

#[derive(Deserialize)]
struct Target {
    architecture: String,
}

/// One build of OVMF, with the variables that it starts from.
pub struct Ovmf {
    pub code: PathBuf,
    template: Option<PathBuf>,
    needs_smm: bool,
    has_keys: bool,
}

impl Ovmf {
    /// A descriptor that is not for OVMF on x86, in two raw files, gives nothing.
    fn described_in(path: &Path) -> Option<Self> {
        let descriptor: Descriptor = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
        let has = |feature: &str| descriptor.features.iter().any(|it| it == feature);
        let find = |file: &FlashFile| {
            let path = path.with_file_name("").join(&file.filename);
            (file.format == "raw" && path.is_file()).then_some(path)
        };
        let is_for_us = descriptor.interfaces.iter().any(|it| it == "uefi")
            && (descriptor.targets.iter()).any(|target| target.architecture == "x86_64");
        is_for_us.then_some(Self {
            code: find(&descriptor.mapping.executable)?,
            template: Some(find(&descriptor.mapping.template)?),
            needs_smm: has("requires-smm"),
            has_keys: has("enrolled-keys"),
        })
    }

    /// In the order of their descriptors' names, which is that of preference.
    fn installed() -> impl Iterator<Item = Self> {
        let folders =
            DESCRIPTOR_FOLDERS.map(|folder| fs::read_dir(locate::own_folder().join(folder)));
        let entries = folders.into_iter().flatten().flatten().flatten();
        let by_name = BTreeMap::from_iter(entries.map(|entry| (entry.file_name(), entry.path())));
        by_name
            .into_values()
            .filter_map(|path| Self::described_in(&path))
    }

    pub fn find(secure_boot: bool) -> Result<Self> {
        let fits = |build: &Self| (build.needs_smm, build.has_keys) == (secure_boot, secure_boot);
        let wanted = if secure_boot { "Secure Boot" } else { "UEFI" };
        Self::installed().find(fits).with_context(|| {
            format!("{wanted} needs OVMF: install the package ovmf, or give --firmware FILE")
        })
    }

    /// A file that no descriptor names is taken to follow OVMF's own names: `OVMF_VARS.fd` goes
    /// with `OVMF_CODE.fd`, and a build for Secure Boot says so.
    fn of_file(code: &Path) -> Self {
        if let Some(build) = Self::installed().find(|build| build.code == code) {
            return build;
        }
        let name = code.file_name().unwrap_or_default().to_string_lossy();
        let real = fs::canonicalize(code).unwrap_or_default();
        let template = code.with_file_name(name.replace("CODE", "VARS"));
        Self {
            template: (template != code && template.is_file()).then_some(template),
            needs_smm: (real.file_name())
                .is_some_and(|it| it.to_string_lossy().contains("secboot")),
            code: code.into(),
            has_keys: false,
        }
    }

    fn open(self, variables: Option<&Path>, fds: &mut PassedFds) -> Result<Uefi> {
        let code_path = fds.open(&self.code)?;
        let vars_template_path = self.template.map(|path| fds.open(&path)).transpose()?;
        let open_variables = |path: &Path| {
            // The VMM fills a new file. If this fails, opening it says why.
            let _ = fs::File::options()
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(path);
            anyhow::Ok(fds.add(
                path.to_string_lossy(),
                passed_fds::open(path, OFlags::RDWR)?,
            ))
        };
        Ok(Uefi {
            code_path,
            vars_template_path,
            vars_path: variables.map(open_variables).transpose()?,
            smm: self.needs_smm,
        })
    }
}

impl Firmware {
    /// Opens the firmware, and adds it to `source`. `variables` is the file for those of UEFI.
    pub(crate) fn open(
        &self,
        variables: Option<&Path>,
        source: &mut BootSource,
        fds: &mut PassedFds,
    ) -> Result<()> {
        let has_kernel = source.kernel_image_path.is_some();
        let is_ovmf = |path| fs::metadata(path).is_ok_and(|file| file.len() > MAX_BIOS_LEN);
        let (bios, ovmf) = match self {
            Self::Auto if variables.is_some() => (None, Some(Ovmf::find(false)?)),
            Self::Auto if has_kernel => (None, None),
            // The VMM looks at the drives, and chooses.
            Self::Auto => match (locate::bios(), Ovmf::find(false).ok()) {
                (Err(missing), None) => return Err(missing),
                (bios, ovmf) => (bios.ok(), ovmf),
            },
            Self::Uefi | Self::UefiSecure => (None, Some(Ovmf::find(*self == Self::UefiSecure)?)),
            Self::File(path) if is_ovmf(path) => (None, Some(Ovmf::of_file(path))),
            _ if has_kernel => {
                bail!("a kernel boots without firmware, or by UEFI, but not by a BIOS")
            }
            _ if variables.is_some() => {
                bail!("--uefi-vars is for UEFI, and this firmware is a BIOS")
            }
            Self::Bios => (Some(locate::bios()?), None),
            Self::File(path) => (Some(path.clone()), None),
        };
        source.firmware_path = bios.map(|path| fds.open(&path)).transpose()?;
        source.uefi = ovmf.map(|ovmf| ovmf.open(variables, fds)).transpose()?;
        Ok(())
    }
}
