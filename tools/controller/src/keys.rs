//! The controller's certificates and its secret, which all its replicas share through one Secret.
//!
//! Each certificate signs itself. The API server is told to trust three: the previous, the current
//! and the next. So a replica that is a step ahead or behind in a rotation is still trusted.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use ring::hmac;
use ring::rand::{SecureRandom, SystemRandom};
use serde_json::json;

use crate::cluster::{Cluster, NAME, unless_code};
use crate::kinds::SECRET;
use crate::object::{Fields, Key, Object, now};

const ROTATED_AT: &str = "/metadata/annotations/husk.io~1rotated-at";
/// For an API server whose clock is behind.
const BACKDATING: Duration = Duration::from_secs(3600);

/// The contents of the Secret.
#[derive(Clone, PartialEq)]
pub struct Keys {
    /// These three are PEM.
    pub certificate: Vec<u8>,
    pub private_key: Vec<u8>,
    pub trusted: Vec<u8>,
    secret: Vec<u8>,
}

impl Keys {
    /// Makes the Secret if it is not there, and rotates it once it is older than `period`.
    pub async fn load(cluster: &Cluster, namespace: &str, period: Duration) -> Result<Self> {
        let key = Key::new(namespace, NAME);
        loop {
            let old = cluster.get(SECRET, &key).await?;
            let mut new = old
                .clone()
                .unwrap_or_else(|| Object::new(SECRET, &key, json!({})));
            let age = new
                .time(ROTATED_AT)
                .map_or(Duration::MAX, |time| time.elapsed().unwrap_or_default());
            if age >= period {
                // After a long time off, the next certificate is too near its end to be used.
                for _ in 0..if age < 2 * period { 1 } else { 2 } {
                    rotate(&mut new, period)?;
                }
            }
            let written = match &old {
                Some(old) => cluster.update(SECRET, old, &new).await,
                None => cluster.create(SECRET, &new).await,
            };
            // On a conflict another replica was first, and what it wrote counts.
            if let Some(secret) = unless_code(409, written)? {
                let read = |name| read(&secret, name);
                return Ok(Self {
                    certificate: read("tls.crt"),
                    private_key: read("tls.key"),
                    trusted: ["previous.crt", "tls.crt", "next.crt"].map(read).concat(),
                    secret: read("secret"),
                });
            }
        }
    }

    /// A secret text for one purpose. Every replica gets the same, now and after a restart.
    pub fn derive(&self, purpose: &str) -> String {
        let tag = hmac::sign(
            &hmac::Key::new(hmac::HMAC_SHA256, &self.secret),
            purpose.as_bytes(),
        );
        tag.as_ref()
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect()
    }
}

fn read(secret: &Object, name: &str) -> Vec<u8> {
    BASE64_STANDARD
        .decode(secret.text(&format!("/data/{name}")))
        .unwrap_or_default()
}

fn rotate(secret: &mut Object, period: Duration) -> Result<()> {
    let key = rcgen::KeyPair::generate()?;
    let mut parameters =
        rcgen::CertificateParams::new([format!("{NAME}.{}.svc", secret.namespace())])?;
    parameters
        .distinguished_name
        .push(rcgen::DnType::CommonName, NAME);
    parameters.not_before = (SystemTime::now() - BACKDATING).into();
    // It waits for up to two periods, and is then used for one.
    parameters.not_after = (SystemTime::now() + 4 * period + BACKDATING).into();
    let mut shared = read(secret, "secret");
    if shared.is_empty() {
        shared = vec![0; 32];
        SystemRandom::new()
            .fill(&mut shared)
            .ok()
            .context("there are no random numbers")?;
    }
    for (name, bytes) in [
        ("previous.crt", read(secret, "tls.crt")),
        ("tls.crt", read(secret, "next.crt")),
        ("tls.key", read(secret, "next.key")),
        ("next.crt", parameters.self_signed(&key)?.pem().into()),
        ("next.key", key.serialize_pem().into()),
        ("secret", shared),
    ] {
        secret.set(&format!("/data/{name}"), BASE64_STANDARD.encode(bytes));
    }
    secret.set(ROTATED_AT, now());
    Ok(())
}
