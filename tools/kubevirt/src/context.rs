//! What reading one VM depends on, beside its own `spec`.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::machine::{Claim, MachineVersion};
use crate::references::References;

/// Which [`MachineVersion`] the VM has.
pub const VERSION_ANNOTATION: &str = "husk.io/machine-version";
/// In a rendered pod's instance: what was known of each [`Claim`], as JSON.
pub const CLAIMS_ANNOTATION: &str = "husk.io/claims";
pub const IGNITION_ANNOTATION: &str = "kubevirt.io/ignitiondata";
pub const NO_PAGE_REPORTING_ANNOTATION: &str = "kubevirt.io/free-page-reporting-disabled";
/// It is a label too.
pub const ISTIO_ANNOTATION: &str = "sidecar.istio.io/inject";

/// What the reader of a manifest knows, and the manifest may not say.
#[derive(Clone, Debug, Default)]
pub struct ReadOptions {
    /// For the objects that name none.
    pub namespace: Option<String>,
    /// For the VMs that name none.
    pub machine_version: Option<MachineVersion>,
    /// Claims that are block devices.
    pub block_claims: Vec<String>,
}

/// The surroundings of one VM.
pub struct Context<'a> {
    pub name: &'a str,
    pub namespace: Option<&'a str>,
    pub version: MachineVersion,
    /// The instance's annotations, over those of its `VirtualMachine`.
    pub annotations: &'a Map<String, Value>,
    pub references: &'a References<'a>,
    pub options: &'a ReadOptions,
    /// Whether `husk render` reads it. Nobody else needs the notes on how that makes a pod.
    pub makes_pod: bool,
}

impl Context<'_> {
    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key)?.as_str()
    }

    pub fn is_true(&self, annotation: &str) -> bool {
        self.annotation(annotation)
            .is_some_and(|text| text.eq_ignore_ascii_case("true"))
    }

    pub fn claim(&self, name: &str) -> Claim {
        let told = self.annotation(CLAIMS_ANNOTATION).and_then(|text| {
            let mut claims: BTreeMap<String, Claim> = serde_json::from_str(text).ok()?;
            claims.remove(name)
        });
        let mut claim = told.unwrap_or_else(|| self.references.claim(self.namespace, name));
        if self.options.block_claims.iter().any(|other| other == name) {
            claim.is_block = Some(true);
        }
        claim
    }
}
