//! An image in a registry.

use std::io::{Cursor, Read};
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::OciDistributionError;
use oci_client::manifest::{
    IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, RegistryOperation};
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
    let variable = |name: &str| {
        let values = [name.into(), name.to_lowercase()].map(std::env::var);
        values.into_iter().flatten().find(|value| !value.is_empty())
    };
    let direct = variable("NO_PROXY").unwrap_or_default();
    let config = ClientConfig {
        protocol,
        https_proxy: variable("HTTPS_PROXY").or(variable("ALL_PROXY")),
        http_proxy: variable("HTTP_PROXY").or(variable("ALL_PROXY")),
        // As for Docker, a registry on this host is never reached through a proxy.
        no_proxy: Some(format!("localhost,127.0.0.0/8,::1,{direct}")),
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

impl Repository {
    fn fetch_manifest(&self, reference: &Reference) -> Result<Vec<u8>, OciDistributionError> {
        let request = (self.client).pull_manifest_raw(reference, &self.auth, &MANIFEST_TYPES);
        Ok(self.runtime.block_on(request)?.0.into())
    }

    fn explain(&self, error: OciDistributionError) -> anyhow::Error {
        use OciDistributionError::{RegistryError, UnauthorizedError};
        match error {
            UnauthorizedError { .. } => self.explain_refusal(),
            RegistryError { envelope, .. } => {
                let messages = Vec::from_iter(envelope.errors.into_iter().map(|it| it.message));
                anyhow!(
                    "{} says: {}",
                    self.reference.registry(),
                    messages.join("; ")
                )
            }
            other => other.into(),
        }
    }

    /// When the client gets no token, it goes on without one. So we ask again to learn why.
    fn explain_refusal(&self) -> anyhow::Error {
        let registry = self.reference.registry();
        let guess = match self.auth {
            RegistryAuth::Anonymous => format!("wants a `docker login {registry}` first"),
            _ => "refuses what `docker login` has stored".into(),
        };
        let guess = format!("{registry} has no such image, or {guess}");
        let request = (self.client).auth(&self.reference, &self.auth, RegistryOperation::Pull);
        match self.runtime.block_on(request) {
            Ok(_) => anyhow!(guess),
            Err(OciDistributionError::AuthenticationFailure(answer)) => {
                anyhow!("{guess}; its token service says {:?}", answer.trim())
            }
            Err(error) => anyhow!(error).context(format!("cannot get a token for {registry}")),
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
