//! The probes of a VM's container.

use serde_json::{Value, json};

use crate::command::{HUSK_PATH, escape_variables};
use crate::field::Field;

/// The most in a field of seconds, with room for what is added to it.
pub const MAX_SECONDS: u32 = i32::MAX as u32 - 60;

/// The readiness probe of a VM that has none of its own. As in KubeVirt, it is ready while it runs,
/// and not while it is paused.
pub fn while_running() -> Value {
    json!({
        "exec": {"command": [HUSK_PATH, "probe", "--running"]},
        "periodSeconds": 5,
        "timeoutSeconds": 15,
        "failureThreshold": 1,
    })
}

/// Turns a probe of the guest into one of the container.
pub fn read(field: &Field, is_liveness: bool) -> Value {
    let probe = field.object();
    let mut result = json!({});
    for key in [
        "failureThreshold",
        "initialDelaySeconds",
        "periodSeconds",
        "successThreshold",
        "timeoutSeconds",
    ] {
        if let Some(number) = probe.get(key).number(0..=MAX_SECONDS) {
            result[key] = json!(number);
        }
    }
    let probe_args = match probe.choice(&["exec", "guestAgentPing", "httpGet", "tcpSocket"]) {
        Some(("exec", exec)) => {
            let command = exec.object().get("command");
            let words = command.items();
            if words.is_empty() {
                command.refuse("is required");
            }
            let words = words.iter().map(|word| word.text().unwrap_or_default());
            ["--"]
                .into_iter()
                .chain(words)
                .map(escape_variables)
                .collect()
        }
        Some(("guestAgentPing", ping)) => {
            ping.object();
            vec!["--ping".to_owned()]
        }
        Some((key, handler)) => {
            result[key] = Value::Object(handler.map());
            return result;
        }
        None => {
            field.refuse("needs exec, guestAgentPing, httpGet or tcpSocket");
            return result;
        }
    };
    let timeout = result["timeoutSeconds"].as_u64().unwrap_or(1).max(1);
    let mut command = [HUSK_PATH, "probe", "--timeout"]
        .map(str::to_owned)
        .to_vec();
    command.push(timeout.to_string());
    // A paused VM is not ready, but the kubelet must not kill it.
    command.extend(is_liveness.then(|| "--pass-if-paused".to_owned()));
    command.extend(probe_args);
    result["exec"] = json!({"command": command});
    // `husk probe` should give up first, because it can say why.
    result["timeoutSeconds"] = json!(timeout + 1);
    result
}
