//! `spec.accessCredentials`: SSH keys and passwords from Secrets.

use crate::field::{Field, Mapping};
use crate::machine::{Credential, SeedKind};
use crate::names;

/// `seed` is the kind of the VM's cloud-init volume, if it has one.
pub fn read(list: &Field, seed: Option<SeedKind>) -> Vec<Credential> {
    let read_item = |item: Field| match item.object().choice(&["sshPublicKey", "userPassword"]) {
        Some(("sshPublicKey", field)) => read_keys(&field.object(), seed),
        Some((_, field)) => read_passwords(&field.object()),
        None => {
            item.refuse("needs sshPublicKey or userPassword");
            None
        }
    };
    list.items().into_iter().filter_map(read_item).collect()
}

fn read_keys(credential: &Mapping, seed: Option<SeedKind>) -> Option<Credential> {
    let secret = read_secret(credential);
    let methods = credential.get("propagationMethod");
    let chosen = methods
        .object()
        .choice(&["noCloud", "configDrive", "qemuGuestAgent"]);
    let Some((method, field)) = chosen else {
        methods.refuse("needs noCloud, configDrive or qemuGuestAgent");
        return None;
    };
    let (kind, volume) = match method {
        "noCloud" => (SeedKind::NoCloud, "cloudInitNoCloud"),
        "configDrive" => (SeedKind::ConfigDrive, "cloudInitConfigDrive"),
        _ => {
            let list = field.object().get("users");
            let users = list.items();
            if users.is_empty() {
                list.refuse("is required");
            }
            let users = users.iter().map(|user| user.required_text().to_owned());
            let users = users.collect();
            return Some(Credential::AgentKeys { secret, users });
        }
    };
    if field.marker() && seed != Some(kind) {
        field.refuse(format_args!("needs a {volume} volume, to carry the keys"));
    }
    Some(Credential::SeedKeys { secret })
}

fn read_passwords(credential: &Mapping) -> Option<Credential> {
    let secret = read_secret(credential);
    let method = credential
        .get("propagationMethod")
        .object()
        .get("qemuGuestAgent");
    if !method.marker() {
        method.refuse("is required");
    }
    Some(Credential::Passwords { secret })
}

fn read_secret(credential: &Mapping) -> String {
    let source = credential.get("source").object();
    let field = source.get("secret").object().get("secretName");
    let name = field.required_text();
    // It becomes the name of a folder.
    if !name.is_empty() && !names::is_valid(name) {
        field.refuse("is not the name of a Secret");
    }
    name.to_owned()
}
