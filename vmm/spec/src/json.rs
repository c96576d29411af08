//! The one place where users' JSON is read.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use crate::VmConfig;

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// JSON that does not fit, with the field, line and column.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ParseError(String);

/// Reads a request body or a config file. A UTF-8 byte order mark is skipped.
pub fn parse<T: DeserializeOwned>(text: &[u8]) -> Result<T, ParseError> {
    if let [0xff, 0xfe, ..] | [0xfe, 0xff, ..] = text {
        return Err(ParseError("the text is UTF-16; save it as UTF-8".into()));
    }
    let text = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text);
    let mut reader = serde_json::Deserializer::from_slice(text);
    let value = serde_path_to_error::deserialize(&mut reader).map_err(|error| {
        ParseError(match error.path().to_string().as_str() {
            "." | "?" => error.inner().to_string(),
            field => format!("{field}: {}", error.inner()),
        })
    })?;
    reader
        .end()
        .map_err(|error| ParseError(error.to_string()))?;
    Ok(value)
}

/// Reads a config file and validates it, so that a value which cannot be used gets its line too.
pub fn parse_config(text: &[u8]) -> Result<VmConfig, ParseError> {
    let config: VmConfig = parse(text)?;
    config.validate().map_err(|invalid| {
        let line = line_of(text, &invalid.field);
        ParseError(format!("{invalid}, at line {line}"))
    })?;
    Ok(config)
}

/// Of the value at a path such as `drives[0].drive_id`, or of the nearest one around it.
fn line_of(text: &[u8], path: &str) -> usize {
    fn child<'a>(parent: &'a [u8], name: &str) -> Option<&'a RawValue> {
        match name.parse::<usize>() {
            Ok(index) => serde_json::from_slice::<Vec<_>>(parent)
                .ok()?
                .get(index)
                .copied(),
            Err(_) => serde_json::from_slice::<BTreeMap<String, _>>(parent)
                .ok()?
                .remove(name),
        }
    }
    let mut value = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text);
    for name in path.split(['.', '[', ']']).filter(|name| !name.is_empty()) {
        let Some(found) = child(value, name) else {
            break;
        };
        value = found.get().as_bytes();
    }
    let before = &text[..value.as_ptr().addr() - text.as_ptr().addr()];
    before.split(|byte| *byte == b'\n').count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_order_mark_and_crlf_change_nothing() {
        let plain = "{\n\t\"machine-config\": {\"vcpu_count\": 2, \"mem_size_mib\": 64}\n}\n";
        let windows = format!("\u{feff}{}", plain.replace('\n', "\r\n"));
        let config: VmConfig = parse(windows.as_bytes()).unwrap();
        assert_eq!(config, parse(plain.as_bytes()).unwrap());
        assert_eq!(config.machine.vcpu_count, 2);
    }

    #[test]
    fn an_unknown_key_passes_only_when_it_is_null() {
        assert!(parse::<VmConfig>(br#"{"vsock_device": null}"#).is_ok());
        let message = parse::<VmConfig>(br#"{"vsock_device": {}}"#)
            .unwrap_err()
            .to_string();
        assert!(
            message.contains("unknown field `vsock_device`"),
            "{message}"
        );
    }

    #[test]
    fn errors_give_the_field_and_line() {
        let text = b"{\"drives\": [\n{\"drive_id\": 7}]}";
        let message = parse::<VmConfig>(text).unwrap_err().to_string();
        assert!(message.starts_with("drives[0].drive_id: "), "{message}");
        assert!(message.contains("line 2"), "{message}");
    }

    #[test]
    fn a_value_that_cannot_be_used_gets_its_field_and_line() {
        let drives = |second: &str| {
            let first = r#""drive_id": "a", "is_root_device": false, "path_on_host": "a""#;
            let text = format!(
                "\u{feff}{{\"drives\": [{{{first}}},\r\n{{\"is_root_device\": false,\r\n{second}}}]}}"
            );
            parse_config(text.as_bytes()).unwrap_err().to_string()
        };
        assert_eq!(
            drives(r#""drive_id": "a", "path_on_host": "b""#),
            r#"drives[1].drive_id: "a" is used twice, at line 3"#
        );
        let lacking = drives(r#""drive_id": "b""#);
        assert!(
            lacking.starts_with("drives[1].") && lacking.ends_with("line 2"),
            "{lacking}"
        );
    }
}
