//! What `docker login` has stored, in its file or with a credential helper.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use docker_credential::{CredentialRetrievalError, DockerCredential};
use oci_client::secrets::RegistryAuth;
use serde_json::Value;

/// The name under which `docker login` keeps the credentials for Docker Hub.
const DOCKER_HUB_LOGIN: &str = "https://index.docker.io/v1/";

pub fn for_registry(registry: &str) -> Result<RegistryAuth> {
    let folder = std::env::var_os("DOCKER_CONFIG").filter(|value| !value.is_empty());
    let in_home = || Some(std::env::home_dir()?.join(".docker"));
    let Some(folder) = folder.map(PathBuf::from).or_else(in_home) else {
        return Ok(RegistryAuth::Anonymous);
    };
    let path = folder.join("config.json");
    let found = match fs::read_to_string(&path) {
        Ok(text) => from_config(&text, registry),
        Err(_) if !path.exists() => Ok(RegistryAuth::Anonymous),
        Err(error) => Err(error.into()),
    };
    found.with_context(|| {
        format!(
            "cannot read Docker's credentials for {registry} in {}",
            path.display()
        )
    })
}

fn from_config(text: &str, registry: &str) -> Result<RegistryAuth> {
    use CredentialRetrievalError::{HelperFailure, NoCredentialConfigured};
    if text.trim().is_empty() {
        return Ok(RegistryAuth::Anonymous);
    }
    let mut config = serde_json::from_str(text)?;
    remove_empty_strings(&mut config);
    let server = match registry {
        "docker.io" => DOCKER_HUB_LOGIN,
        other => other,
    };
    let found =
        docker_credential::get_credential_from_reader(config.to_string().as_bytes(), server);
    Ok(match found {
        // For a registry that they have nothing for, most helpers fail, and some give no user.
        Err(NoCredentialConfigured | HelperFailure { .. }) => RegistryAuth::Anonymous,
        Ok(DockerCredential::UsernamePassword(user, _)) if user.is_empty() => {
            RegistryAuth::Anonymous
        }
        Ok(DockerCredential::UsernamePassword(user, password)) => {
            RegistryAuth::Basic(user, password)
        }
        // Azure, which is who issues these, takes one as the password of this user.
        Ok(DockerCredential::IdentityToken(token)) => {
            RegistryAuth::Basic("00000000-0000-0000-0000-000000000000".into(), token)
        }
        Err(error) => return Err(error.into()),
    })
}

/// To Docker, an empty setting is the same as none.
fn remove_empty_strings(value: &mut Value) {
    if let Value::Object(fields) = value {
        fields.retain(|_, field| field != "");
        fields.values_mut().for_each(remove_empty_strings);
    }
}

#[test]
fn what_docker_takes_for_no_credentials_is_no_error() {
    for text in [
        "",
        "\n",
        "{}",
        r#"{"credsStore": ""}"#,
        r#"{"auths": {"quay.io": {"auth": ""}}}"#,
    ] {
        assert_eq!(
            from_config(text, "quay.io").unwrap(),
            RegistryAuth::Anonymous,
            "{text}"
        );
    }
    let text = r#"{"auths": {"quay.io": {"auth": "YTpi", "identitytoken": ""}}}"#;
    assert_eq!(
        from_config(text, "quay.io").unwrap(),
        RegistryAuth::Basic("a".into(), "b".into())
    );
    assert!(from_config("{", "quay.io").is_err());
}
