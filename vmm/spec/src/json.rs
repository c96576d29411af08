//! The one place where users' JSON is read.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use crate::VmConfig;
use crate::lenient::{drop_hinting, drop_replaced_devices, remove_stray_keys};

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
///
/// It refuses every unknown key that is not null. [`parse_config_file`] is as lenient as Firecracker.
pub fn parse_config(text: &[u8]) -> Result<VmConfig, ParseError> {
    validated(parse(text)?, text)
}

/// Like [`parse_config`], but accepts what Firecracker accepts. It also returns a warning for each
/// part of the file that it ignores.
pub fn parse_config_file(text: &[u8]) -> Result<(VmConfig, Vec<String>), ParseError> {
    let (mut config, stray_keys) = parse_without_stray_keys(text)?;
    let warn = |key| format!("the unknown key {key:?} is ignored");
    let mut warnings: Vec<String> = stray_keys.into_iter().map(warn).collect();
    warnings.extend(drop_hinting(&mut config));
    let replaced = drop_replaced_devices(&mut config);
    if replaced.is_empty() {
        return Ok((validated(config, text)?, warnings));
    }
    // The lists no longer match the text, so an error cannot be given a line.
    let invalid = |invalid| ParseError(format!("{invalid}, with each id counted once"));
    config.validate().map_err(invalid)?;
    Ok((config, [warnings, replaced].concat()))
}

/// Also returns the paths of those keys.
fn parse_without_stray_keys(text: &[u8]) -> Result<(VmConfig, Vec<String>), ParseError> {
    let strict_error = match parse(text) {
        Ok(config) => return Ok((config, Vec::new())),
        Err(error) => error,
    };
    let Ok(mut file) = parse::<serde_json::Value>(text) else {
        return Err(strict_error);
    };
    let ignored = remove_stray_keys(&mut file);
    if ignored.is_empty() {
        return Err(strict_error);
    }
    let config = serde_path_to_error::deserialize(file).map_err(|error| {
        let field = error.path().to_string();
        ParseError(format!(
            "{field}: {}, at line {}",
            error.inner(),
            line_of(text, &field)
        ))
    })?;
    Ok((config, ignored))
}

fn validated(config: VmConfig, text: &[u8]) -> Result<VmConfig, ParseError> {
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
    use serde_json::json;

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
    fn a_file_may_have_the_keys_that_firecracker_ignores_and_no_others() {
        let file = |machine: &str| {
            let text = format!(
                r#"{{"enable_diff_snapshots": true, "console": "ttyS0", "unset": null,
                "entropy": {{"rate_limiter": {{"ops": {{"size": 1, "refill_time": 2, "note": 3}}}}}},
                "machine-config": {{"vcpu_count": 2, "mem_size_mib": 64{machine}}}}}"#
            );
            parse_config_file(text.as_bytes())
        };
        let (config, mut ignored) = file("").unwrap();
        ignored.sort();
        assert_eq!(
            ignored,
            [
                "console",
                "enable_diff_snapshots",
                "entropy.rate_limiter.ops.note"
            ]
            .map(|key| format!("the unknown key {key:?} is ignored"))
        );
        assert!(config.machine.vcpu_count == 2 && config.entropy.is_some());
        let message = file(r#", "smtp": true"#).unwrap_err().to_string();
        assert!(
            message.contains("unknown field `smtp`") && message.ends_with("line 3"),
            "{message}"
        );
    }

    #[test]
    fn in_a_file_the_last_device_with_an_id_wins_and_hinting_is_ignored() {
        let drive =
            |id, path| json!({"drive_id": id, "is_root_device": false, "path_on_host": path});
        let pmem = |path| json!({"id": "p", "path_on_host": path});
        let interface = |id, tap| json!({"iface_id": id, "host_dev_name": tap});
        let text = json!({
            "drives": [drive("a", "old"), drive("b", "other"), drive("a", "new")],
            "pmem": [pmem("old"), pmem("new")],
            "network-interfaces": [interface("a", "old"), interface("b", "other"), interface("a", "new")],
            "balloon": {"amount_mib": 0, "deflate_on_oom": true, "free_page_hinting": true},
        });
        let (config, warnings) = parse_config_file(text.to_string().as_bytes()).unwrap();
        let expected = json!({
            "drives": [drive("a", "new"), drive("b", "other")],
            "pmem": [pmem("new")],
            "network-interfaces": [interface("b", "other"), interface("a", "new")],
            "balloon": {"amount_mib": 0, "deflate_on_oom": true},
        });
        assert_eq!(config, serde_json::from_value(expected).unwrap());
        assert_eq!(warnings.len(), 4, "{warnings:?}");
        assert!(parse_config(text.to_string().as_bytes()).is_err());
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
