//! Files of Kubernetes objects, and the VMs among them.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::context::ReadOptions;
use crate::diagnostic::{Diagnostic, ManifestError};
use crate::field::{Diagnostics, Field};
use crate::instancetype;
use crate::line_index::LineIndex;
use crate::machine::{MachineVersion, VmDefinition};
use crate::references::References;
use crate::vm::{Vm, VmReader};
use crate::yaml::{parse, to_yaml_text};

const VERSIONS: [&str; 4] = [
    "kubevirt.io/v1",
    "kubevirt.io/v1alpha3",
    "kubevirt.io/v1alpha2",
    "kubevirt.io/v1alpha1",
];
const KINDS: [&str; 3] = [
    "VirtualMachineInstance",
    "VirtualMachine",
    "OfflineVirtualMachine",
];
/// How the instance in a pod of the first release starts, and what follows its name.
const FIRST_RELEASE_INSTANCE: [&str; 2] = [
    r#"{"apiVersion":"kubevirt.io/v1","kind":"VirtualMachineInstance","metadata":{"name":""#,
    r#"},"spec":"#,
];

/// One file of YAML or JSON.
pub struct Source {
    pub name: String,
    pub bytes: Vec<u8>,
    /// Its objects are on the cluster already, so they are only looked things up in.
    pub is_reference: bool,
}

/// Kubernetes objects that have been checked, among which is at least one VM.
#[derive(Clone, Debug, Default)]
pub struct Manifest {
    pub(crate) entries: Vec<ManifestObject>,
    notes: Vec<Diagnostic>,
}

/// One Kubernetes object of a manifest.
#[derive(Clone, Debug)]
pub enum ManifestObject {
    Vm(Box<Vm>),
    /// Such as a Service or a Secret, which is passed on as it is.
    Other(Value),
}

/// A source that has been parsed.
struct File<'a> {
    source: &'a Source,
    text: String,
    documents: Vec<Value>,
}

impl Manifest {
    /// Reads one file, with the default options.
    pub fn read(bytes: &[u8]) -> Result<Self, ManifestError> {
        Self::read_all(&[Source::unnamed(bytes)], &ReadOptions::default())
    }

    /// Reads files whose VMs are to become pods. An object in one can refer to those in any.
    pub fn read_all(sources: &[Source], options: &ReadOptions) -> Result<Self, ManifestError> {
        Self::from_files(&parse_all(sources)?, options, true)
    }

    /// Reads a file whose VM is about to run. In a pod, `namespace` is the pod's, and wins.
    pub fn read_to_run(bytes: &[u8], namespace: Option<&str>) -> Result<Self, ManifestError> {
        let sources = [Source::unnamed(bytes)];
        let mut files = parse_all(&sources)?;
        let File {
            text, documents, ..
        } = &mut files[0];
        for document in documents {
            if let (Some(namespace), Some(Value::Object(metadata))) =
                (namespace, document.get_mut("metadata"))
            {
                metadata.insert("namespace".to_owned(), json!(namespace));
            }
        }
        // Such a pod names no machine version, but its instance has just this form.
        let [start, after_name] = FIRST_RELEASE_INSTANCE;
        let rest = text
            .strip_prefix(start)
            .and_then(|rest| rest.split_once('"'));
        let is_old = rest.is_some_and(|(_, rest)| rest.starts_with(after_name));
        let options = ReadOptions {
            machine_version: is_old.then_some(MachineVersion::V1),
            ..ReadOptions::default()
        };
        Self::from_files(&files, &options, false)
    }

    pub fn vms(&self) -> impl Iterator<Item = &Vm> {
        self.entries.iter().filter_map(|entry| match entry {
            ManifestObject::Vm(vm) => Some(&**vm),
            ManifestObject::Other(_) => None,
        })
    }

    pub fn machines(&self) -> impl Iterator<Item = &VmDefinition> {
        self.vms().map(Vm::machine)
    }

    /// The fields that work differently from KubeVirt's. The user should see them.
    pub fn notes(&self) -> &[Diagnostic] {
        &self.notes
    }

    fn from_files(
        files: &[File],
        options: &ReadOptions,
        makes_pod: bool,
    ) -> Result<Self, ManifestError> {
        let mut references = References::default();
        // Where an object is in both, the one that is about to be applied counts.
        for is_reference in [false, true] {
            let chosen = files
                .iter()
                .filter(|file| file.source.is_reference == is_reference);
            chosen
                .flat_map(|file| &file.documents)
                .for_each(|object| references.add(object));
        }
        let mut reader = ObjectReader {
            vms: VmReader {
                options,
                references: &references,
                makes_pod,
            },
            entries: Vec::new(),
            names: HashSet::new(),
        };
        let (mut errors, mut notes) = (Vec::new(), Vec::new());
        for file in files.iter().filter(|file| !file.source.is_reference) {
            let mut lines: Option<Vec<LineIndex>> = None;
            for (index, document) in file.documents.iter().enumerate() {
                let diagnostics = Diagnostics::default();
                reader.read(&Field::root(document, &diagnostics));
                let mut place = |mut found: Vec<Diagnostic>| {
                    for diagnostic in &mut found {
                        let lines =
                            lines.get_or_insert_with(|| parse(&file.text).unwrap_or_default());
                        diagnostic.file = (files.len() > 1).then(|| file.source.name.clone());
                        diagnostic.line = lines
                            .get(index)
                            .and_then(|lines| lines.find(&diagnostic.path));
                    }
                    found.sort_by_key(|diagnostic| diagnostic.line);
                    found.dedup();
                    found
                };
                errors.extend(place(diagnostics.errors.take()));
                notes.extend(place(diagnostics.notes.take()));
            }
        }
        let entries = reader.entries;
        let manifest = Self { entries, notes };
        if !errors.is_empty() {
            Err(ManifestError(errors))
        } else if manifest.machines().next().is_none() {
            let why = "the manifest has no VirtualMachineInstance or VirtualMachine";
            Err(ManifestError::general(why))
        } else {
            Ok(manifest)
        }
    }
}

impl Source {
    fn unnamed(bytes: &[u8]) -> Self {
        Self {
            name: String::new(),
            bytes: bytes.into(),
            is_reference: false,
        }
    }
}

fn parse_all(sources: &[Source]) -> Result<Vec<File<'_>>, ManifestError> {
    let (mut files, mut errors) = (Vec::new(), Vec::new());
    for source in sources {
        match to_yaml_text(&source.bytes).and_then(|text| Ok((parse(&text)?, text))) {
            Ok((documents, text)) => files.push(File {
                source,
                text,
                documents,
            }),
            Err(ManifestError(found)) => errors.extend(found.into_iter().map(|error| Diagnostic {
                file: (sources.len() > 1).then(|| source.name.clone()),
                ..error
            })),
        }
    }
    if errors.is_empty() {
        Ok(files)
    } else {
        Err(ManifestError(errors))
    }
}

/// Sorts objects by their kind, and collects the results.
struct ObjectReader<'a> {
    vms: VmReader<'a>,
    entries: Vec<ManifestObject>,
    /// The namespace and the name of each VM so far.
    names: HashSet<(Option<String>, String)>,
}

impl ObjectReader<'_> {
    fn read(&mut self, field: &Field) {
        if !field.value.is_object() {
            field.refuse("each document must be a mapping, with an apiVersion and a kind");
            return;
        }
        let version = field.child("apiVersion").required_text();
        let kind = field.child("kind").required_text();
        if kind.ends_with("List") && field.child("items").is_set() {
            field
                .child("items")
                .items()
                .iter()
                .for_each(|item| self.read(item));
        } else if version.starts_with("kubevirt.io/") || KINDS.contains(&kind) {
            field.child("apiVersion").one_of(&VERSIONS);
            if field.child("kind").one_of(&KINDS).is_some() {
                self.add_vm(field, kind);
            }
        } else if version.starts_with(instancetype::GROUP) {
            // The cluster has no such kind, so it is not passed on.
            instancetype::check_object(field);
        } else if version.contains(".kubevirt.io/") && !version.starts_with("cdi.") {
            field
                .child("kind")
                .unsupported("it needs KubeVirt's controllers");
        } else {
            let mut object = field.value.clone();
            if let (Some(namespace), Some(Value::Object(metadata))) =
                (&self.vms.options.namespace, object.get_mut("metadata"))
            {
                metadata.entry("namespace").or_insert(json!(namespace));
            }
            self.entries.push(ManifestObject::Other(object));
        }
    }

    fn add_vm(&mut self, field: &Field, kind: &str) {
        let vm = self.vms.read(field, kind);
        let name = field.child("metadata").child("name");
        if !self
            .names
            .insert((vm.namespace.clone(), vm.machine().name.clone()))
            && name.asks()
        {
            name.note("is an earlier VM's too, which this one may replace");
        }
        self.entries.push(ManifestObject::Vm(Box::new(vm)));
    }
}
