//! An image in a registry.

use std::io::{Cursor, Read};
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use docker_credential::{CredentialRetrievalError, DockerCredential};
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::OciDistributionError;
use oci_client::manifest::{
    IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference};
use tokio::runtime::{Builder, Runtime};
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::digest::Digest;
use crate::oci::{self, BlobStore, Descriptor, Image};

const MANIFEST_TYPES: [&str; 4] = [
    OCI_IMAGE_INDEX_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
    IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    IMAGE_MANIFEST_MEDIA_TYPE,
];
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const READ_TIMEOUT: Duration = Duration::from_secs(120);
/// The name under which `docker login` keeps the credentials for Docker Hub.
const DOCKER_HUB_LOGIN: &str = "https://index.docker.io/v1/";

/// A connection to one repository.
struct Repository {
    reference: Reference,
    client: Client,
    auth: RegistryAuth,
    runtime: Runtime,
}

pub fn open(reference: &Reference, auth: RegistryAuth) -> Result<Image> {
    #[expect(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but builds in seconds"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let mut repository = Repository {
        reference: reference.clone(),
        client: client(ClientProtocol::Https)?,
        auth,
        runtime: (Builder::new_multi_thread().worker_threads(1).enable_all()).build()?,
    };
    let mut manifest = repository.fetch_manifest(reference);
    if matches!(manifest, Err(OciDistributionError::RequestError(_)))
        && allows_http(reference.registry())
    {
        repository.client = client(ClientProtocol::Http)?;
        manifest = repository.fetch_manifest(reference);
    }
    let mut manifest = manifest.map_err(|error| repository.explain(error))?;
    if let Some(digest) = reference.digest() {
        manifest = oci::read_document(Digest::try_from(digest.to_owned())?.verify(&manifest[..]))?;
    }
    Image::from_manifest(oci::parse(&manifest, "manifest")?, Box::new(repository))
}

fn client(protocol: ClientProtocol) -> Result<Client> {
    let config = ClientConfig {
        protocol,
        connect_timeout: Some(CONNECT_TIMEOUT),
        read_timeout: Some(READ_TIMEOUT),
        user_agent: concat!("husk/", env!("CARGO_PKG_VERSION")),
        ..ClientConfig::default()
    };
    Client::try_from(config).context("cannot set TLS up; is the package ca-certificates installed?")
}

/// As for Docker, a registry on this host needs no TLS, and others can be listed.
fn allows_http(registry: &str) -> bool {
    let host = registry.rsplit_once(':').map_or(registry, |(host, _)| host);
    let listed = std::env::var("HUSK_INSECURE_REGISTRIES").unwrap_or_default();
    host == "localhost"
        || host.parse().is_ok_and(|it: IpAddr| it.is_loopback())
        || listed.split(',').any(|entry| entry.trim() == registry)
}

/// What `docker login` has stored, in its file or with a credential helper.
pub fn credentials(registry: &str) -> Result<RegistryAuth> {
    use CredentialRetrievalError::{ConfigNotFound, HelperFailure, NoCredentialConfigured};
    let server = match registry {
        "docker.io" => DOCKER_HUB_LOGIN,
        other => other,
    };
    Ok(match docker_credential::get_credential(server) {
        Ok(DockerCredential::UsernamePassword(user, password)) => {
            RegistryAuth::Basic(user, password)
        }
        // Azure, which is who issues these, takes one as the password of this user.
        Ok(DockerCredential::IdentityToken(token)) => {
            RegistryAuth::Basic("00000000-0000-0000-0000-000000000000".into(), token)
        }
        // A helper fails for a registry that it has nothing for.
        Err(ConfigNotFound | NoCredentialConfigured | HelperFailure { .. }) => {
            RegistryAuth::Anonymous
        }
        Err(CredentialRetrievalError::ConfigReadError) if !has_docker_config() => {
            RegistryAuth::Anonymous
        }
        Err(error) => bail!("cannot read Docker's credentials for {registry}: {error}"),
    })
}

fn has_docker_config() -> bool {
    let in_home = || Some(std::env::home_dir()?.join(".docker"));
    let folder = std::env::var_os("DOCKER_CONFIG").map(Into::into);
    (folder.or_else(in_home)).is_some_and(|folder| folder.join("config.json").exists())
}

impl Repository {
    fn fetch_manifest(&self, reference: &Reference) -> Result<Vec<u8>, OciDistributionError> {
        let request = (self.client).pull_manifest_raw(reference, &self.auth, &MANIFEST_TYPES);
        Ok(self.runtime.block_on(request)?.0.into())
    }

    fn explain(&self, error: OciDistributionError) -> anyhow::Error {
        use OciDistributionError::{AuthenticationFailure, RegistryError, UnauthorizedError};
        let registry = self.reference.registry();
        match (error, &self.auth) {
            (UnauthorizedError { .. } | AuthenticationFailure(_), RegistryAuth::Anonymous) => {
                anyhow!("{registry} has no such image, or wants a `docker login {registry}` first")
            }
            (UnauthorizedError { .. } | AuthenticationFailure(_), _) => {
                anyhow!("{registry} has no such image, or refuses what `docker login` has stored")
            }
            (RegistryError { envelope, .. }, _) => {
                let messages = envelope.errors.into_iter().map(|error| error.message);
                anyhow!("{registry} says: {}", Vec::from_iter(messages).join("; "))
            }
            (other, _) => other.into(),
        }
    }
}

impl BlobStore for Repository {
    fn open(&self, blob: &Descriptor) -> Result<Box<dyn Read + '_>> {
        let digest = blob.digest.to_string();
        let request = self.client.pull_blob_stream(&self.reference, &*digest);
        let response = self.runtime.block_on(request);
        let body = StreamReader::new(response.map_err(|error| self.explain(error))?.stream);
        let handle = self.runtime.handle().clone();
        Ok(Box::new(SyncIoBridge::new_with_handle(body, handle)))
    }

    fn open_manifest(&self, blob: &Descriptor) -> Result<Box<dyn Read + '_>> {
        let reference = self.reference.clone_with_digest(blob.digest.to_string());
        let bytes = self.fetch_manifest(&reference);
        Ok(Box::new(Cursor::new(bytes.map_err(|it| self.explain(it))?)))
    }
}
