//! The value of `--image`.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use oci_client::Reference;
use oci_client::secrets::RegistryAuth;

use crate::archive::{self, Files};
use crate::oci::Image;
use crate::registry;

/// Where an image is, in the notation of skopeo and Podman.
pub enum ImageName {
    Registry(Reference),
    Local {
        transport: Transport,
        path: PathBuf,
        /// Which of the images in it.
        name: Option<String>,
    },
}

/// The form of a local image.
#[derive(Clone, Copy)]
pub enum Transport {
    Oci,
    OciArchive,
    DockerArchive,
}

impl Transport {
    fn prefix(self) -> &'static str {
        match self {
            Self::Oci => "oci:",
            Self::OciArchive => "oci-archive:",
            Self::DockerArchive => "docker-archive:",
        }
    }
}

impl ImageName {
    pub fn parse(text: &str) -> Result<Self> {
        for transport in [
            Transport::Oci,
            Transport::OciArchive,
            Transport::DockerArchive,
        ] {
            let Some(rest) = text.strip_prefix(transport.prefix()) else {
                continue;
            };
            // Both the path and the name may have colons, so the path is the part that exists.
            let mut splits = rest.match_indices(':').map(|(at, _)| rest.split_at(at));
            let split = splits.rfind(|(path, _)| Path::new(path).exists());
            let (path, name) = match split {
                Some((path, name)) if !Path::new(rest).exists() => (path, Some(name[1..].into())),
                _ => (rest, None),
            };
            ensure!(!path.is_empty(), "{text} needs a path after it");
            return Ok(Self::Local {
                transport,
                path: std::path::absolute(path)?,
                name,
            });
        }
        let is_path =
            text.starts_with(['.', '/']) || Path::new(text).is_file() && text.contains('.');
        ensure!(
            !is_path,
            "{text} is a path; say what it holds with oci-archive:{text}, docker-archive:{text} or \
             oci:{text}, or give a disk image to --disk"
        );
        let reference = text.strip_prefix("docker://").unwrap_or(text).parse();
        let wrong =
            |error| anyhow!("{text:?} is not the name of an image, such as debian:12: {error}");
        reference.map(Self::Registry).map_err(wrong)
    }

    /// This is apart from `open`, since it may run a credential helper, which the sandbox forbids.
    pub fn credentials(&self) -> Result<RegistryAuth> {
        match self {
            Self::Registry(reference) => crate::credentials::for_registry(reference.registry()),
            Self::Local { .. } => Ok(RegistryAuth::Anonymous),
        }
    }

    /// Reads the image's manifest and configuration.
    pub fn open(&self, auth: RegistryAuth) -> Result<Image> {
        let (transport, path, name) = match self {
            Self::Registry(reference) => return registry::open(reference, auth),
            Self::Local {
                transport,
                path,
                name,
            } => (transport, path, name.as_deref()),
        };
        match transport {
            Transport::Oci => archive::open_layout(Files::Folder(path.clone()), name),
            Transport::OciArchive => archive::open_layout(Files::of_archive(path)?, name),
            Transport::DockerArchive => archive::open_saved(Files::of_archive(path)?, name),
        }
    }
}

/// The full name, under which the cache knows the image.
impl Display for ImageName {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Registry(reference) => formatter.write_str(&reference.whole()),
            Self::Local {
                transport,
                path,
                name,
            } => {
                write!(formatter, "{}{}", transport.prefix(), path.display())?;
                name.iter().try_for_each(|it| write!(formatter, ":{it}"))
            }
        }
    }
}
