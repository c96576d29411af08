//! The one place where users' JSON is read.

use serde::de::DeserializeOwned;

/// JSON that does not fit, with the field, line and column.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ParseError(String);

/// Reads a request body or a config file. A UTF-8 byte order mark is skipped.
pub fn parse<T: DeserializeOwned>(text: &[u8]) -> Result<T, ParseError> {
    if let [0xff, 0xfe, ..] | [0xfe, 0xff, ..] = text {
        return Err(ParseError("the text is UTF-16; save it as UTF-8".into()));
    }
    let text = text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text);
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::VmConfig;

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
}
