//! Runs the `husk` command in a VM's pod, which is the controller's only way to a VM.
//!
//! The pod's network may belong to the guest, and the VM must not depend on a connection to us.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Api, AttachParams, AttachedProcess};
use manifest::{HUSK_PATH, VM_CONTAINER};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use crate::cluster::{Cluster, plain_error};
use crate::object::Key;

const TIMEOUT: Duration = Duration::from_secs(55);
/// The pod is not trusted.
const MAX_OUTPUT: u64 = 1 << 20;

/// What a command that succeeded has printed.
pub struct Output {
    pub stdout: Vec<u8>,
    pub stderr: String,
}

pub async fn spawn(
    cluster: &Cluster,
    pod: &Key,
    arguments: &[&str],
    has_input: bool,
) -> Result<AttachedProcess> {
    let pods = Api::<Pod>::namespaced(cluster.client.clone(), &pod.namespace);
    let streams = AttachParams::default()
        .container(VM_CONTAINER)
        .stdin(has_input);
    let command = [&[HUSK_PATH], arguments].concat();
    let process = timeout(TIMEOUT, pods.exec(&pod.name, command, &streams)).await;
    process
        .context("the node did not answer")?
        // Whoever called us would take the code of this refusal to be about their own request.
        .map_err(|error| {
            anyhow!(
                "cannot reach the pod {}: {:#}",
                pod.name,
                plain_error(error)
            )
        })
}

/// Runs a command that is done within a minute.
pub async fn husk(cluster: &Cluster, pod: &Key, arguments: &[&str]) -> Result<Output> {
    let output = timeout(TIMEOUT, husk_with_input(cluster, pod, arguments, "")).await;
    output.context("the VM did not answer")?
}

/// Runs a command for as long as it takes. If it fails, the error is what it said.
pub async fn husk_with_input(
    cluster: &Cluster,
    pod: &Key,
    arguments: &[&str],
    input: &str,
) -> Result<Output> {
    let mut process = spawn(cluster, pod, arguments, !input.is_empty()).await?;
    if let Some(mut stdin) = process.stdin() {
        stdin.write_all(input.as_bytes()).await?;
        stdin.shutdown().await?;
    }
    let status = process.take_status().context("the command has no status")?;
    let (stdout, stderr) =
        tokio::try_join!(read_all(process.stdout()), read_all(process.stderr()))?;
    let stderr = String::from_utf8_lossy(&stderr).into_owned();
    let status = status.await.context("the connection to the pod was lost")?;
    if status.status.as_deref() != Some("Success") {
        let last_words = stderr
            .lines()
            .next_back()
            .map(|line| line.trim_start_matches("husk: "));
        bail!(
            "{}",
            last_words
                .or(status.message.as_deref())
                .unwrap_or("the command failed")
        );
    }
    Ok(Output { stdout, stderr })
}

async fn read_all(stream: Option<impl AsyncRead + Unpin>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if let Some(stream) = stream
        && stream.take(MAX_OUTPUT).read_to_end(&mut bytes).await? as u64 == MAX_OUTPUT
    {
        bail!("the command printed too much");
    }
    Ok(bytes)
}
