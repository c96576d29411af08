//! The secret of one migration, and the TLS settings that follow from it.
//!
//! Both sides derive the same Ed25519 key pair from the secret. Each shows the public half as a raw
//! public key (RFC 7250), and accepts only a peer that proves to have the same. So no certificate,
//! name or clock is involved.

use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Result};
use ring::digest::{SHA256, digest};
use rustix::rand::{GetRandomFlags, getrandom};
use rustls::client::AlwaysResolvesClientRawPublicKeys;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::ring::sign::any_eddsa_type;
use rustls::crypto::{CryptoProvider, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error,
    PeerIncompatible, ServerConfig, SignatureScheme,
};

/// Anyone who connects learns the public key, and can try guesses against it at leisure.
const MIN_LEN: usize = 32;
/// What precedes the 32 bytes of an Ed25519 private key in PKCS #8 (RFC 8410).
const PKCS8_PREFIX: [u8; 16] = [
    0x30, 0x2e, 0x02, 0x01, 0x00, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x04, 0x22, 0x04, 0x20,
];

/// A secret that the source and the target of a migration share.
#[derive(Clone)]
pub struct Key(String);

impl FromStr for Key {
    type Err = anyhow::Error;

    /// Space around the key is no part of it, and nor is the byte order mark that an editor adds.
    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}').trim();
        anyhow::ensure!(
            text.len() >= MIN_LEN,
            "a migration's key needs {MIN_LEN} random characters or more; \
             `openssl rand -hex 16` makes one"
        );
        Ok(Self(text.into()))
    }
}

impl Key {
    pub fn generate() -> Result<Self> {
        let mut bytes = [0; 16];
        getrandom(&mut bytes, GetRandomFlags::empty()).context("cannot make a key")?;
        Ok(Self(format!("{:032x}", u128::from_le_bytes(bytes))))
    }

    /// The secret itself. It is not `Display`, so that it gets into no message by accident.
    pub fn reveal(&self) -> &str {
        &self.0
    }

    pub(super) fn client_config(&self) -> Result<Arc<ClientConfig>> {
        let pair = self.key_pair()?;
        let config = ClientConfig::builder_with_provider(provider().into())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(SameKey(pair.clone())))
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(pair)));
        Ok(config.into())
    }

    pub(super) fn server_config(&self) -> Result<Arc<ServerConfig>> {
        let pair = self.key_pair()?;
        let mut config = ServerConfig::builder_with_provider(provider().into())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(Arc::new(SameKey(pair.clone())))
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(pair)));
        config.send_tls13_tickets = 0;
        Ok(config.into())
    }

    fn key_pair(&self) -> Result<Arc<CertifiedKey>> {
        let seed = digest(&SHA256, format!("husk migration 1 {}", self.0).as_bytes());
        let private = any_eddsa_type(&[&PKCS8_PREFIX, seed.as_ref()].concat().into())?;
        let public = private.public_key().context("the key has no public half")?;
        Ok(CertifiedKey::new(vec![public.to_vec().into()], private).into())
    }
}

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but is far smaller"
)]
fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Accepts the peer that has this key pair.
#[derive(Debug)]
struct SameKey(Arc<CertifiedKey>);

impl SameKey {
    fn check(&self, shown: &CertificateDer<'_>) -> Result<(), Error> {
        match *shown == self.0.cert[0] {
            true => Ok(()),
            false => Err(CertificateError::ApplicationVerificationFailure.into()),
        }
    }
}

/// The methods that rustls's two traits have in common.
macro_rules! verify_signatures_of_raw_keys {
    () => {
        fn requires_raw_public_keys(&self) -> bool {
            true
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = provider().signature_verification_algorithms;
            verify_tls13_signature_with_raw_key(message, &key[..].into(), signature, &algorithms)
        }
    };
}

impl ServerCertVerifier for SameKey {
    verify_signatures_of_raw_keys!();

    fn verify_server_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(key).map(|()| ServerCertVerified::assertion())
    }
}

impl ClientCertVerifier for SameKey {
    verify_signatures_of_raw_keys!();

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(key).map(|()| ClientCertVerified::assertion())
    }
}

#[cfg(test)]
mod tests {
    use rustls::{ClientConnection, Connection, ServerConnection};

    use super::*;

    /// Whether the target ends up taking the source for genuine.
    fn is_admitted(source: Arc<ClientConfig>, target: &Key) -> bool {
        let source = ClientConnection::new(source, "husk".try_into().unwrap()).unwrap();
        let target = ServerConnection::new(target.server_config().unwrap()).unwrap();
        let mut sides: [Connection; 2] = [source.into(), target.into()];
        for turn in 0..3 {
            let mut flight = Vec::new();
            while sides[turn % 2].write_tls(&mut flight).unwrap() > 0 {}
            let receiver = &mut sides[1 - turn % 2];
            receiver.read_tls(&mut &flight[..]).unwrap();
            if receiver.process_new_packets().is_err() {
                return false;
            }
        }
        !sides[1].is_handshaking()
    }

    #[test]
    fn only_a_source_that_has_the_secret_is_admitted() {
        let [right, wrong] = [(); 2].map(|()| Key::generate().unwrap());
        let saved = format!("\u{feff}{}\r\n", right.reveal());
        let read_back = saved.parse::<Key>().unwrap();
        assert!(is_admitted(read_back.client_config().unwrap(), &right));
        assert!(!is_admitted(wrong.client_config().unwrap(), &right));

        // These two accept the target. One shows its own public key, and one the target's.
        let (right_pair, wrong_pair) = (right.key_pair().unwrap(), wrong.key_pair().unwrap());
        for shown in [&wrong_pair, &right_pair] {
            let mut config = ClientConfig::clone(&right.client_config().unwrap());
            let pair = CertifiedKey::new(shown.cert.clone(), wrong_pair.key.clone());
            config.client_auth_cert_resolver =
                Arc::new(AlwaysResolvesClientRawPublicKeys::new(pair.into()));
            assert!(!is_admitted(config.into(), &right));
        }
    }
}
