//! The flags of `husk run` that go into a cloud-init seed.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use runner::seed::{self, CloudInit, SeedFormat};

/// The flags that go into a cloud-init seed.
#[derive(clap::Args)]
#[command(next_help_heading = "cloud-init")]
pub struct CloudInitFlags {
    /// User data, which the guest gets byte for byte
    #[arg(long, value_name = "FILE")]
    user_data: Option<PathBuf>,
    /// Network configuration, in the seed's own format
    #[arg(long, value_name = "FILE")]
    network_data: Option<PathBuf>,
    /// A file of public keys for the default user, or one such key
    #[arg(long = "ssh-key", value_name = "FILE")]
    ssh_keys: Vec<String>,
    /// cloud-init runs again when this changes [default: the system UUID]
    #[arg(long, value_name = "TEXT")]
    instance_id: Option<String>,
    /// The kind of seed disk [default: nocloud]
    #[arg(long, value_name = "FORMAT")]
    seed: Option<SeedFlag>,
    /// Make the seed an ISO 9660 CD-ROM, instead of a FAT disk
    #[arg(long)]
    pub seed_cdrom: bool,
}

/// The values of `--seed`.
#[derive(Clone, Copy, clap::ValueEnum)]
enum SeedFlag {
    Nocloud,
    /// OpenStack's, which Cluster API uses
    #[value(alias = "config-drive")]
    Configdrive,
}

impl CloudInitFlags {
    /// The seed that the flags describe. Without any of them there is one only if `is_wanted`.
    pub fn read(&self, is_wanted: bool) -> Result<Option<CloudInit>> {
        let files = [&self.user_data, &self.network_data];
        let has_files = files.iter().any(|file| file.is_some()) || !self.ssh_keys.is_empty();
        if !is_wanted && !has_files && self.seed.is_none() && self.instance_id.is_none() {
            return Ok(None);
        }
        let mut ssh_keys = Vec::new();
        for source in &self.ssh_keys {
            ssh_keys.extend(public_keys(source)?);
        }
        Ok(Some(CloudInit {
            format: match self.seed {
                None | Some(SeedFlag::Nocloud) => SeedFormat::Nocloud,
                Some(SeedFlag::Configdrive) => SeedFormat::Configdrive,
            },
            user_data: self.user_data.as_deref().map(read).transpose()?,
            network_data: self.network_data.as_deref().map(read).transpose()?,
            instance_id: self.instance_id.clone(),
            ssh_keys,
        }))
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    seed::read_seed_file(path).with_context(|| format!("cannot read {}", path.display()))
}

/// The keys of `--ssh-key`, whose value is a file or a key itself.
fn public_keys(source: &str) -> Result<Vec<String>> {
    let is_key = |line: &str| line.contains(" AAAA");
    let is_inline = is_key(source) && fs::metadata(source).is_err();
    let text = if is_inline {
        source.into()
    } else {
        String::from_utf8_lossy(&read(source.as_ref())?).into_owned()
    };
    ensure!(
        !text.contains("PRIVATE KEY"),
        "{source} is a private key; give the public one, which ends in .pub"
    );
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    let keys: Vec<_> = lines
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
        .map(String::from)
        .collect();
    ensure!(
        !keys.is_empty() && keys.iter().all(|key| is_key(key)),
        "{source} does not hold public keys, one to a line, such as `ssh-ed25519 AAAA...`"
    );
    Ok(keys)
}

#[test]
fn key_files_may_come_from_windows_but_may_not_be_private() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let keys = |text: &str| {
        fs::write(&file, text).unwrap();
        public_keys(file.path().to_str().unwrap())
    };
    let both = keys("\u{feff}ssh-rsa AAAA1 me\r\n\r\n# old\r\nssh-ed25519 AAAA2\r\n").unwrap();
    assert_eq!(both, ["ssh-rsa AAAA1 me", "ssh-ed25519 AAAA2"]);
    assert!(
        keys("-----BEGIN OPENSSH PRIVATE KEY-----")
            .unwrap_err()
            .to_string()
            .contains("private")
    );
    assert!(keys("").is_err());
    assert_eq!(public_keys("ssh-rsa AAAA3").unwrap(), ["ssh-rsa AAAA3"]);
}
