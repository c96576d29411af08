//! The cluster that `tools/dev cluster` makes, and `husk-controller` beside it.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use tempfile::TempDir;

use crate::{Process, json, program, scratch, wait_until};

/// Runs kubectl with these words, none of which has a space. Gives all that it printed.
pub fn try_kubectl(words: &str, input: &str) -> Result<String, String> {
    let mut process = Process::spawn(Command::new("kubectl").args(words.split(' ')));
    process.send(input);
    process.stdin = None;
    let printed = process.stdout.finish() + &process.stderr.finish();
    if process.wait().success() {
        Ok(printed.trim_end().into())
    } else {
        Err(printed)
    }
}

/// As [`try_kubectl`], for a command that must succeed. Gives its standard output.
#[track_caller]
pub fn kubectl(words: &str) -> String {
    crate::run(Command::new("kubectl").args(words.split(' ')))
}

/// The server refuses unknown fields by itself, and kubectl is slow to fetch the schemas.
#[track_caller]
pub fn kubectl_apply(objects: &str) {
    try_kubectl(
        "apply --server-side --force-conflicts --validate=false -f -",
        objects,
    )
    .unwrap();
}

/// `husk-controller` as a process beside the API server, with the rights that it has in a pod.
pub struct Controller {
    pub process: Process,
    _account: TempDir,
}

impl Controller {
    /// Starts the cluster's one controller, and waits until it serves.
    pub fn start(arguments: &[&str]) -> Self {
        Self::install();
        // Or else the API server would be slow to try again after an earlier controller has gone.
        kubectl(
            "delete --ignore-not-found -n husk-controller lease/husk-controller apiservice/v1.subresources.kubevirt.io",
        );
        let mut controller = Self::spawn(&[&["--port=443"], arguments].concat());
        controller.process.stderr.expect("is the leader");
        wait_until("the aggregated API", Self::is_serving);
        controller
    }

    pub fn is_serving() -> bool {
        try_kubectl("get --raw /apis/subresources.kubevirt.io/v1/version", "").is_ok()
    }

    pub fn spawn(arguments: &[&str]) -> Self {
        let account = scratch();
        let token = kubectl("-n husk-controller create token husk-controller");
        let config = account.path().join("kubeconfig");
        let cluster = json!({"server": "https://10.200.0.1:6443", "certificate-authority": cluster_folder().join("ca.crt")});
        let context = json!({"cluster": "test", "user": "own", "namespace": "husk-controller"});
        let settings = json!({
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "own", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": context}],
            "current-context": "test",
        });
        fs::write(&config, settings.to_string()).unwrap();
        let mut command = Command::new(program("husk-controller"));
        command.env("KUBECONFIG", config).args(arguments);
        Self {
            process: Process::spawn(&mut command),
            _account: account,
        }
    }

    /// Applies `controller.yaml`, and points its Service at this machine.
    pub fn install() {
        let done = cluster_folder().join("controller-is-installed");
        if !done.exists() {
            kubectl_apply(include_str!("../../resources/kubernetes/controller.yaml"));
            let service = r#"{"spec":{"type":"ExternalName","externalName":"localhost"}}"#;
            kubectl(&format!(
                "-n husk-controller patch service husk-controller --type merge -p {service}"
            ));
            fs::write(done, "").unwrap();
        }
    }
}

fn cluster_folder() -> PathBuf {
    let folder = env::var_os("HUSK_CLUSTER_DIR");
    folder
        .expect("this needs an API server: run `tools/dev test --all controller`")
        .into()
}
