//! The errors and notes that reading a manifest gives.

use std::fmt;

/// An error or a note about one field of a manifest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnostic {
    /// Set only if several files were read.
    pub file: Option<String>,
    pub line: Option<u64>,
    /// Such as `spec.domain.devices.disks[0].name`; empty for the document as a whole.
    pub path: String,
    pub message: String,
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        if let Some(file) = &self.file {
            write!(out, "{}: ", file.escape_debug())?;
        }
        if let Some(line) = self.line {
            write!(out, "line {line}: ")?;
        }
        if !self.path.is_empty() {
            write!(out, "{}: ", self.path.escape_debug())?;
        }
        out.write_str(&self.message)
    }
}

/// Every reason why a manifest cannot be used. It prints one to a line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ManifestError(pub Vec<Diagnostic>);

impl ManifestError {
    /// An error about the whole manifest, and not about one field.
    pub(crate) fn general(message: impl fmt::Display) -> Self {
        Self(vec![Diagnostic {
            file: None,
            line: None,
            path: String::new(),
            message: message.to_string(),
        }])
    }
}

impl fmt::Display for ManifestError {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let lines: Vec<String> = self.0.iter().map(Diagnostic::to_string).collect();
        out.write_str(&lines.join("\n"))
    }
}

impl std::error::Error for ManifestError {}
