//! From a file's bytes to its YAML documents, within limits.

use serde::de::{DeserializeOwned, IgnoredAny};
use serde_saphyr::Error;
use serde_saphyr::ExternalMessageSource::Parser;
use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::granit_parser::ErrorKind;

use crate::diagnostic::{Diagnostic, ManifestError};

/// The most bytes in a manifest.
pub const MAX_SIZE: usize = 8 << 20;
const MAX_DEPTH: usize = 64;
const MAX_DOCUMENTS: usize = 4096;
/// Keys count too, and what an alias stands for counts each time.
const MAX_VALUES: usize = 1_000_000;
const MAX_EXPANDED_SIZE: usize = 64 << 20;

pub fn to_yaml_text(bytes: &[u8]) -> Result<String, ManifestError> {
    decode(bytes).map(escape_if_json)
}

fn decode(bytes: &[u8]) -> Result<String, ManifestError> {
    if bytes.len() > MAX_SIZE {
        let why = format!("the manifest is larger than {} MiB", MAX_SIZE >> 20);
        return Err(ManifestError::general(why));
    }
    // PowerShell redirects kubectl's output as UTF-16.
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = bytes.as_chunks::<2>();
        let units: Vec<u16> = pairs.iter().copied().map(unit).collect();
        String::from_utf16(&units).ok().filter(|_| odd.is_empty())
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    };
    text.ok_or_else(|| ManifestError::general("the manifest is not UTF-8 text"))
}

/// JSON is read as YAML, whose strings differ in one way: they must escape a few more characters.
fn escape_if_json(text: String) -> String {
    let needs_escape = |c| {
        matches!(
            c,
            '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}'
        )
    };
    if !text.contains(needs_escape) || serde_json::from_str::<IgnoredAny>(&text).is_err() {
        return text;
    }
    let spell = |c| {
        if needs_escape(c) {
            format!("\\u{:04x}", u32::from(c))
        } else {
            String::from(c)
        }
    };
    text.chars().map(spell).collect()
}

pub fn parse<T: DeserializeOwned>(text: &str) -> Result<Vec<T>, ManifestError> {
    let options = serde_saphyr::options! {
        // Kubernetes reads YAML 1.1, in which a file mode of 0644 is octal.
        legacy_octal_numbers: true,
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_documents: MAX_DOCUMENTS,
            max_nodes: MAX_VALUES,
            max_events: 3 * MAX_VALUES,
            max_total_scalar_bytes: MAX_EXPANDED_SIZE,
            // Many VMs may well share one anchor.
            enforce_alias_anchor_ratio: false,
        },
    };
    serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
        let Some(message) = exceeded_limit(&error) else {
            return ManifestError::general(error);
        };
        ManifestError(vec![Diagnostic {
            file: None,
            line: error.location().map(|location| location.line()),
            path: String::new(),
            message,
        }])
    })
}

fn exceeded_limit(error: &Error) -> Option<String> {
    let too_deep = || format!("the manifest is nested more than {MAX_DEPTH} levels deep");
    let too_many = || format!("the manifest has more than {MAX_VALUES} values, with its aliases");
    Some(match error {
        Error::AliasError { error, .. } => return exceeded_limit(error),
        Error::AliasReplayLimitExceeded { .. } => too_many(),
        Error::AliasReplayStackDepthExceeded { .. } => too_deep(),
        Error::ExternalMessage { source, .. } => match &**source {
            Parser(error) if matches!(error.kind(), ErrorKind::RecursionLimitExceeded) => {
                too_deep()
            }
            _ => return None,
        },
        Error::Budget { breach, .. } => match breach {
            BudgetBreach::Depth { .. } => too_deep(),
            BudgetBreach::Documents { .. } => {
                format!("the manifest has more than {MAX_DOCUMENTS} documents")
            }
            BudgetBreach::Events { .. }
            | BudgetBreach::Nodes { .. }
            | BudgetBreach::RecordedAnchorEvents { .. } => too_many(),
            BudgetBreach::ScalarBytes { .. } | BudgetBreach::RecordedAnchorBytes { .. } => {
                let most = MAX_EXPANDED_SIZE >> 20;
                format!("the manifest's aliases make it larger than {most} MiB")
            }
            _ => return None,
        },
        _ => return None,
    })
}
