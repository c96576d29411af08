//! Our certificate, and the CA by which the API server's is checked.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use subresources::FrontProxy;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig, ServerConnection};

use crate::cluster::Cluster;
use crate::keys::Keys;
use crate::kinds::CONFIG_MAP;
use crate::object::{Fields, Key};

/// All that a connection is accepted with.
pub struct Tls {
    pub keys: Keys,
    pub acceptor: TlsAcceptor,
    pub front_proxy: FrontProxy,
}

impl Tls {
    pub async fn load(cluster: &Cluster, keys: Keys) -> Result<Self> {
        let key = Key::new("kube-system", "extension-apiserver-authentication");
        let settings = cluster
            .get(CONFIG_MAP, &key)
            .await?
            .with_context(|| format!("{key} is missing"))?;
        let setting = |name: &str| settings.text(&format!("/data/requestheader-{name}"));
        let list = |name| {
            serde_json::from_str::<Option<Vec<String>>>(setting(name))
                .ok()
                .flatten()
                .unwrap_or_default()
        };

        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(
            CertificateDer::pem_slice_iter(setting("client-ca-file").as_bytes()).flatten(),
        );
        ensure!(
            !roots.is_empty(),
            "the API server has no aggregation layer: it needs --requestheader-client-ca-file"
        );
        // The kubelet's probes and the webhooks' calls come with no certificate.
        let verifier = WebPkiClientVerifier::builder_with_provider(Arc::new(roots), provider())
            .allow_unauthenticated()
            .build()?;
        let config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_single_cert(
                vec![CertificateDer::from_pem_slice(&keys.certificate)?],
                PrivateKeyDer::from_pem_slice(&keys.private_key)?,
            )?;
        Ok(Self {
            keys,
            acceptor: Arc::new(config).into(),
            front_proxy: FrontProxy {
                allowed_names: list("allowed-names"),
                username_headers: list("username-headers"),
                group_headers: list("group-headers"),
                extra_header_prefixes: list("extra-headers-prefix"),
            },
        })
    }
}

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but is far quicker to build"
)]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

pub fn client_subject(connection: &ServerConnection) -> Option<Vec<u8>> {
    let certificate =
        webpki::EndEntityCert::try_from(connection.peer_certificates()?.first()?).ok()?;
    Some(certificate.subject().into())
}
